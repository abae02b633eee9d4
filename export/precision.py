"""int8, for CPUs. The input and the outputs keep their types."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import onnx

from modekit.core.images import Pixels
from modekit.export.graph import quiet, tidy

_CALIBRATION_BATCH = 8


class _Calibration:
    def __init__(self, batches: Iterable[Pixels]) -> None:
        self._batches = (
            batch[start : start + _CALIBRATION_BATCH]
            for batch in batches
            for start in range(0, len(batch), _CALIBRATION_BATCH)
        )

    def get_next(self) -> dict[str, Pixels] | None:
        return next(({"image": batch} for batch in self._batches), None)


def to_int8(graph: onnx.ModelProto, calibration: Iterable[Pixels]) -> onnx.ModelProto:
    """Static quantisation of the backbone. The normalisation and the head stay in float32."""
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

    kinds = ["Conv", "MatMul"]
    # Quantised sums let a ResNet stay in integers throughout. Between layer norms, the sums
    # have outliers that eight bits cannot hold.
    if not any(node.op_type == "LayerNormalization" for node in graph.graph.node):
        kinds += ["Add", "Relu", "Clip", "MaxPool"]
    with tempfile.TemporaryDirectory() as folder, quiet():
        source, result = Path(folder) / "float.onnx", Path(folder) / "int8.onnx"
        onnx.save(graph, source)
        quantize_static(
            source,
            result,
            _Calibration(calibration),
            quant_format=QuantFormat.QDQ,
            op_types_to_quantize=kinds,
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
            per_channel=True,
            reduce_range=True,  # without VNNI, full-range products overflow
            calibration_providers=["CPUExecutionProvider"],
            extra_options={"CalibMovingAverage": True, "MatMulConstBOnly": True},
        )
        return tidy(onnx.load(result))
