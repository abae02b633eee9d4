import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from modekit.core import Frame, InputError, ModekitError, evaluate
from modekit.export import export, pipeline
from modekit.export.verify import drawn_images
from modekit.infer import Predictor
from modekit.train import load_run

pytestmark = pytest.mark.usefixtures("traced_once")


def test_the_graph_and_its_card(onnx_file, good_run):
    session = onnxruntime.InferenceSession(onnx_file, providers=["CPUExecutionProvider"])
    ends = [(end.name, end.type, end.shape) for end in session.get_inputs() + session.get_outputs()]
    assert ends == [
        ("image", "tensor(uint8)", ["batch", 32, 32, 3]),
        ("probabilities", "tensor(float)", ["batch", 4]),
    ]
    card = json.loads(session.get_modelmeta().custom_metadata_map["modekit"])
    assert (card["format"], card["size"], card["fit"]) == (1, [32, 32], "squash")
    assert card["classes"] == ["cross", "disc", "square", "triangle"]
    model = load_run(good_run.run, device="cpu")
    for count in (1, 5):
        images = drawn_images(Frame((32, 32)), count)
        expected = model.probabilities(images)
        np.testing.assert_allclose(session.run(None, {"image": images})[0], expected, atol=1e-5)


def test_the_file_scores_as_its_run(onnx_file, good_run, shapes):
    assert evaluate(Predictor(onnx_file), shapes / "fog").accuracy == good_run.target_accuracy


def assert_no_local_path(path, repository):
    content = path.read_bytes()
    for place in (repository, sys.prefix, path.parent, ".py" + '"'):
        assert str(place).encode() not in content


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "size"), [("fp32", 1.01), ("fp16", 0.65), ("int8", 0.45)])
def test_each_precision(precision, size, cli, good_run, onnx_file, repository):
    options = ["--precision", precision, "--tolerance", 0.03, "--out", "m.onnx", "--json"]
    result = cli("export", good_run.run, *options).json
    assert result["bytes"] == Path("m.onnx").stat().st_size < size * onnx_file.stat().st_size
    assert result["agreement"] > 0.95
    assert result["reference_accuracy"] == good_run.validation_accuracy
    card = Predictor("m.onnx").card
    assert (card.precision, card.validation_accuracy) == (precision, result["accuracy"])
    assert_no_local_path(Path("m.onnx").absolute(), repository)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize(
    "backbone", ["test_resnet", "test_convnext", "test_efficientnet", "test_vit"]
)
def test_each_family_trains_with_mode_exports_and_agrees(backbone, precision, quick, repository):
    run = quick(backbone=backbone, size="32x64", settings={"model.pretrained": False}).run
    result = export(run, precision=precision, tolerance=1)
    assert result.max_probability_difference < {"fp32": 1e-4, "fp16": 0.02, "int8": 0.2}[precision]
    assert_no_local_path(result.path.absolute(), repository)


def scrambled(graph, *_):
    [head] = [tensor for tensor in graph.graph.initializer if list(tensor.dims) == [4, 256]]
    head.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(head)[::-1], head.name))
    return graph


@pytest.mark.slow
def test_a_file_that_loses_accuracy_or_disagrees_is_refused(
    good_run, onnx_file, monkeypatch, tmp_path
):
    monkeypatch.setattr(pipeline, "trace", lambda *_: scrambled(onnx.load(onnx_file)))
    with pytest.raises(ModekitError, match="accuracy falls from.*--tolerance 0.01"):
        export(good_run.run, out="m.onnx", precision="int8")
    assert not list(tmp_path.iterdir())
    Path("m.onnx").write_bytes(earlier := onnx_file.read_bytes())
    with pytest.raises(ModekitError, match="differs from the torch model"):
        export(good_run.run, out="m.onnx")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [earlier]


@pytest.mark.slow
def test_a_moved_run_exports_and_takes_data(quick, few_shapes, cli):
    quick(shutil.copytree(few_shapes, "data"), out="here")
    Path("here").rename("there")
    Path("data").rename("moved")
    assert export("there").accuracy is None
    with pytest.raises(InputError, match="--data"):
        export("there", precision="int8")
    assert "--data" in cli("explore", "there").err
    assert cli("explore", "there", "--data", "moved").status == 0
    assert export("there", data="moved").accuracy is not None


def test_images_that_were_cleaned_away_do_not_block_an_export(quick, few_shapes, cli):
    quick(shutil.copytree(few_shapes, "data"), out="run")
    shutil.rmtree("data/fog")
    outcome = cli("export", "run", "--json")
    assert outcome.json["images"] == 12 and "20 of the run's 80 images are gone" in outcome.err
