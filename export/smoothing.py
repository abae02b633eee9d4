"""SmoothQuant (Xiao et al., ICML 2023), which readies a transformer for eight bits.

A few channels of a linear layer's input are far larger than the rest, and would take all the
levels. Each channel is divided by a factor, and its weights multiplied by it, so that both come
to the same range. In float32 the graph computes what it did.
"""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import helper, numpy_helper

from modekit.core.images import Pixels
from modekit.core.scores import Floats
from modekit.infer.runtime import ort

_LEAST_PEAK = 1e-3  # so that an idle channel gets no extreme factor


def smoothed(model: onnx.ModelProto, batches: Iterable[Pixels]) -> onnx.ModelProto:
    """A copy, whose nodes are no longer in topological order."""
    result = _copy(model)
    graph = result.graph
    matrices = {each.name: each for each in graph.initializer if len(each.dims) == 2}
    layers = [node for node in graph.node if node.op_type == "MatMul" and node.input[1] in matrices]
    peaks = _channel_peaks(model, {layer.input[0] for layer in layers}, batches) if layers else {}
    for layer in layers:
        inputs, weights = layer.input[0], numpy_helper.to_array(matrices[layer.input[1]])
        ranges = np.maximum([peaks[inputs], np.abs(weights).max(axis=1)], _LEAST_PEAK)
        factors = np.sqrt(ranges[0] / ranges[1])
        smooth, scales, scaled = (f"{layer.output[0]}_{n}" for n in ("input", "scales", "weights"))
        graph.initializer.append(numpy_helper.from_array(1 / factors, scales))
        graph.initializer.append(numpy_helper.from_array(weights * factors[:, None], scaled))
        graph.node.append(helper.make_node("Mul", [inputs, scales], [smooth], smooth))
        layer.input[:] = smooth, scaled
    for unused in matrices.keys() - {name for node in graph.node for name in node.input}:
        graph.initializer.remove(matrices[unused])
    return result


def _channel_peaks(
    model: onnx.ModelProto, names: set[str], batches: Iterable[Pixels]
) -> dict[str, Floats]:
    """For each named tensor, the largest magnitude in each channel of its last axis."""
    watched = _copy(model)
    graph, outputs = watched.graph, {name: f"{name}_peaks" for name in names}
    graph.initializer.append(numpy_helper.from_array(np.array([0], np.int64), "over_rows"))
    for name, peaks in outputs.items():
        rows, sizes = f"{name}_rows", f"{name}_sizes"
        graph.node.append(helper.make_node("Flatten", [name], [rows], axis=-1))
        graph.node.append(helper.make_node("Abs", [rows], [sizes]))
        graph.node.append(helper.make_node("ReduceMax", [sizes, "over_rows"], [peaks], keepdims=0))
        graph.output.append(helper.make_tensor_value_info(peaks, onnx.TensorProto.FLOAT, None))
    session = ort.InferenceSession(watched.SerializeToString(), providers=["CPUExecutionProvider"])
    found = zip(*(session.run(list(outputs.values()), {"image": b}) for b in batches), strict=True)
    return {name: np.max(peaks, axis=0) for name, peaks in zip(outputs, found, strict=True)}


def _copy(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy
