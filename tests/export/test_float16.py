"""`onnx.reference` computes in real float16, as a GPU does and ONNX Runtime's CPU provider not."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from modekit.core import Frame, ModekitError
from modekit.export import export, float16
from modekit.export.verify import drawn_images
from modekit.train import load_run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

IMAGES = drawn_images(Frame((32, 32)), 4)
ROOT_MEAN_SQUARE = """
<ir_version: 10, opset_import: ["": 20]>
g (uint8[n, 32, 32, 3] image) => (float[n] y) <int64[3] axes = {1, 2, 3}, float size = {3072}> {
    [cast] x = Cast<to = 1>(image)
    [square] squares = Mul(x, x)
    [sum] total = ReduceSum<keepdims = 0>(squares, axes)
    [mean] mean = Div(total, size)
    [root] root = Sqrt(mean)
    [negate] y = Neg(root)
}
"""


def in_real_float16(graph, images):
    return ReferenceEvaluator(graph).run(None, {"image": images})[0]


def test_large_sums_stay_in_float32_and_the_rest_does_not():
    graph = onnx.parser.parse_model(ROOT_MEAN_SQUARE)
    converted = float16.to_float16(graph, [IMAGES])
    float16.refuse_overflow(converted, [IMAGES])
    expected = in_real_float16(graph, IMAGES)
    np.testing.assert_allclose(in_real_float16(converted, IMAGES), expected, rtol=1e-3)
    types = {value.name: value.type.tensor_type.elem_type for value in converted.graph.value_info}
    assert types["root"] == onnx.TensorProto.FLOAT16


def test_an_overflow_that_the_cpu_provider_hides_is_refused():
    converted = float16.to_float16(onnx.parser.parse_model(ROOT_MEAN_SQUARE), [IMAGES * 0])
    assert np.isinf(in_real_float16(converted, IMAGES)).all()
    with pytest.raises(ModekitError, match="tensor total overflows"):
        float16.refuse_overflow(converted, [IMAGES])


@pytest.mark.slow
def test_ccfp_gives_its_answers_in_real_float16(quick, monkeypatch):
    weights = quick(method="ccfp", size=32, out="run").run / "weights.safetensors"
    tensors = load_file(weights)
    tensors["classifier.backbone.0.0.weight"] *= 100  # as large as a pretrained ResNet's sums
    with safe_open(weights, "pt") as file:
        save_file(tensors, "louder", file.metadata())
    Path("louder").replace(weights)
    graph = onnx.load(export("run", precision="fp16", tolerance=1).path)
    expected = load_run("run", device="cpu").probabilities(IMAGES[:1])
    np.testing.assert_allclose(in_real_float16(graph, IMAGES[:1]), expected, atol=0.02)
    monkeypatch.setattr(float16, "_HEADROOM", 1e-9)
    with pytest.raises(ModekitError, match="overflows"):
        export("run", precision="fp16", tolerance=1)
