import numpy as np
import onnx
from onnx import numpy_helper

from modekit.export.graph import tidy
from modekit.export.int8 import to_int8
from modekit.export.smoothing import smoothed
from modekit.infer.runtime import ort

LAYERS = """
<ir_version: 10, opset_import: ["" : 20]>
layers (uint8[n, 4, 16] image) => (float[n, 4, 16] out) {
    pixels = Cast<to = 1>(image)
    normal = LayerNormalization(pixels, gains)
    hidden = MatMul(normal, weights)
    again = MatMul(normal, weights)
    out = Add(hidden, again)
}
"""
IMAGES = np.random.default_rng(0).integers(0, 256, (64, 4, 16), np.uint8)


def with_an_outlier():
    """One channel is 300 times as large as the rest, and one is idle. Two layers share weights."""
    model, gains = onnx.parser.parse_model(LAYERS), np.ones(16, np.float32)
    weights = np.random.default_rng(1).normal(size=(16, 16)).astype(np.float32)
    gains[:2], weights[0] = (300, 0), weights[0] / 300
    for name, values in {"gains": gains, "weights": weights}.items():
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return tidy(model)


def run(model, images=IMAGES):
    session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(None, {"image": images})[0]


def test_smoothing_changes_no_answer():
    model = with_an_outlier()
    result = tidy(smoothed(model, [IMAGES]))
    np.testing.assert_allclose(run(result), run(model), atol=1e-4)
    assert "weights" not in {each.name for each in result.graph.initializer}


def test_an_outlying_channel_leaves_the_others_their_levels():
    model = with_an_outlier()
    result = to_int8(model, [IMAGES])
    assert any(each.data_type == onnx.TensorProto.INT8 for each in result.graph.initializer)
    assert np.linalg.norm(run(result) - run(model)) < 0.04 * np.linalg.norm(run(model))
    np.testing.assert_allclose(run(result, IMAGES[:1]), run(result)[:1], atol=1e-5)
