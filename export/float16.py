"""float16, for GPUs, with whatever comes near its largest number kept in float32.

ONNX Runtime's CPU provider computes such graphs in float32, so an overflow does not show in their
answers. The magnitude of every tensor is therefore measured.
"""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import TensorProto, helper

from modekit.core.errors import ModekitError
from modekit.core.images import Pixels
from modekit.core.loading import cores
from modekit.export.graph import quiet, tidy
from modekit.infer.runtime import ort

_LARGEST = float(np.finfo(np.float16).max)
_HEADROOM = 16  # for images that are unlike the measured ones
_BATCH = 4


def to_float16(graph: onnx.ModelProto, calibration: Iterable[Pixels]) -> onnx.ModelProto:
    """The input and the outputs keep their types."""
    from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST, convert_float_to_float16

    peaks = _peaks(graph, TensorProto.FLOAT, calibration)
    large = {name for name, peak in peaks.items() if not peak <= _LARGEST / _HEADROOM}
    kept = [node.name for node in graph.graph.node if large & {*node.input, *node.output}]
    # The converter would declare these float16, even for weights that it leaves in float32.
    weights = {tensor.name for tensor in graph.graph.initializer}
    for value in [value for value in graph.graph.value_info if value.name in weights]:
        graph.graph.value_info.remove(value)
    with quiet():
        converted = convert_float_to_float16(
            graph,
            keep_io_types=True,
            op_block_list=[*DEFAULT_OP_BLOCK_LIST, "Softmax"],
            node_block_list=kept,
        )
    _skip_round_trips(converted.graph)
    return tidy(converted)


def refuse_overflow(graph: onnx.ModelProto, batches: Iterable[Pixels]) -> None:
    for name, peak in _peaks(graph, TensorProto.FLOAT16, batches).items():
        if not peak <= _LARGEST:
            raise ModekitError(
                f"In fp16 the tensor {name} overflows on the validation images, and a GPU would "
                "give wrong predictions. No file was written. Take --precision fp32."
            )


def _skip_round_trips(graph: onnx.GraphProto) -> None:
    """The converter passes through float16 even between two nodes that it leaves in float32."""

    def casts(to: int) -> list[onnx.NodeProto]:
        found = (node for node in graph.node if node.op_type == "Cast")
        return [node for node in found if helper.get_node_attr_value(node, "to") == to]

    narrowing = {node.output[0]: node for node in casts(TensorProto.FLOAT16)}
    for node in casts(TensorProto.FLOAT):
        if node.input[0] in narrowing:
            node.input[0] = narrowing[node.input[0]].input[0]
    used = {name for node in graph.node for name in node.input}
    for name in narrowing.keys() - used:
        graph.node.remove(narrowing[name])


def _peaks(graph: onnx.ModelProto, dtype: int, batches: Iterable[Pixels]) -> dict[str, float]:
    """The largest magnitude in each tensor of a type, over some images."""
    watched = onnx.shape_inference.infer_shapes(graph)
    body = watched.graph
    peaks = {
        weights.name: float(np.abs(onnx.numpy_helper.to_array(weights)).max(initial=0))
        for weights in body.initializer
        if weights.data_type == dtype
    }
    typed = {value.name for value in body.value_info if value.type.tensor_type.elem_type == dtype}
    names = [name for node in body.node for name in node.output if name in typed]
    for name in names:
        body.node.extend(
            [
                helper.make_node("Cast", [name], [f"{name}/wide"], to=TensorProto.FLOAT),
                helper.make_node("Abs", [f"{name}/wide"], [f"{name}/size"]),
                helper.make_node("ReduceMax", [f"{name}/size"], [f"{name}/peak"], keepdims=0),
            ]
        )
        body.output.append(helper.make_tensor_value_info(f"{name}/peak", TensorProto.FLOAT, []))
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, cores()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(watched.SerializeToString(), options, ["CPUExecutionProvider"])
    wanted = [f"{name}/peak" for name in names]
    found = [
        session.run(wanted, {"image": batch[start : start + _BATCH]})
        for batch in batches
        for start in range(0, len(batch), _BATCH)
    ]
    return peaks | dict(zip(names, np.max(found, axis=0).tolist(), strict=True))
