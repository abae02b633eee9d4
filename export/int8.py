"""int8, for CPUs. The input and the outputs keep their types."""

import tempfile
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import onnx

from modekit.core.images import Pixels
from modekit.export.graph import quiet, tidy
from modekit.export.smoothing import smoothed

_CALIBRATION_BATCH = 8
_TRANSFORMER_BATCHES = 8  # each image has tens or hundreds of tokens
_LEAST_PATCH = 8


class _Calibration:
    def __init__(self, batches: Iterable[Pixels]) -> None:
        self.batches = (
            batch[start : start + _CALIBRATION_BATCH]
            for batch in batches
            for start in range(0, len(batch), _CALIBRATION_BATCH)
        )

    def get_next(self) -> dict[str, Pixels] | None:
        return next(({"image": batch} for batch in self.batches), None)


def to_int8(graph: onnx.ModelProto, calibration: Iterable[Pixels]) -> onnx.ModelProto:
    """Static quantisation of the backbone. The normalisation and the head stay in float32."""
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

    kinds, in_float32, options = ["Conv", "MatMul"], [], {}
    # Quantised sums let a ResNet stay in integers throughout. Between layer norms, the sums
    # have outliers that eight bits cannot hold.
    if not any(node.op_type == "LayerNormalization" for node in graph.graph.node):
        kinds += ["Add", "Relu", "Clip", "MaxPool"]
    else:
        calibration = list(islice(_Calibration(calibration).batches, _TRANSFORMER_BATCHES))
        graph = tidy(smoothed(graph, calibration))
        in_float32 = _patch_embeddings(graph) + _attention_products(graph)
        options = {"OpTypesToExcludeOutputQuantization": ["MatMul"]}
    with tempfile.TemporaryDirectory() as folder, quiet():
        source, result = Path(folder) / "float.onnx", Path(folder) / "int8.onnx"
        onnx.save(graph, source)
        quantize_static(
            source,
            result,
            _Calibration(calibration),
            quant_format=QuantFormat.QDQ,
            op_types_to_quantize=kinds,
            nodes_to_exclude=in_float32,
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
            per_channel=True,
            reduce_range=True,  # without VNNI, full-range products overflow
            calibration_providers=["CPUExecutionProvider"],
            extra_options={"CalibMovingAverage": True, **options},
        )
        return tidy(onnx.load(result))


def _patch_embeddings(graph: onnx.ModelProto) -> list[str]:
    """They take little of the time, and their error would pass through every block."""
    sides = {each.name: each.dims[-1] for each in graph.graph.initializer if each.dims}
    convolutions = (node for node in graph.graph.node if node.op_type == "Conv")
    return [node.name for node in convolutions if sides.get(node.input[1], 0) >= _LEAST_PATCH]


def _attention_products(graph: onnx.ModelProto) -> list[str]:
    """Over hundreds of patches, most weights of attention are below one level in eight bits."""
    constants = {each.name for each in graph.graph.initializer}
    products = (node for node in graph.graph.node if node.op_type == "MatMul")
    return [node.name for node in products if node.input[1] not in constants]
