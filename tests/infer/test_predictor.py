import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from PIL import Image

from modekit.core import InputError, evaluate
from modekit.export import export
from modekit.infer import Predictor, runtime


@pytest.fixture(scope="module")
def predictor(onnx_file):
    return Predictor(onnx_file, device="cpu")


@pytest.fixture
def paths(few_shapes):
    return sorted((few_shapes / "paint").rglob("*.png"))


def test_paths_images_and_arrays_agree(predictor, paths):
    image = Image.open(paths[0])
    array = np.asarray(image)
    kinds = [paths[0], str(paths[0]), image, array, array[None], [image]]
    assert len({predictor.predict(kind)[0].confidence for kind in kinds}) == 1
    assert predictor.predict([]) == []
    with pytest.raises(InputError, match=r"uint8 \[n, 32, 32, 3\]"):
        predictor.probabilities(array[None])


def test_threads_may_share_it(predictor, paths):
    expected = [found.confidence for found in predictor.predict(paths)]
    with ThreadPoolExecutor(8) as pool:
        shared = [found.confidence for [found] in pool.map(predictor.predict, paths * 5)]
    assert shared == pytest.approx(expected * 5, abs=1e-5)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (None, "has no modekit model card"),
        ({"format": 99, "classes": None}, "has format 99.*newer modekit"),
        ({"size": None}, "is damaged: size"),
        ({"classes": ["a"]}, "does not fit its graph"),
    ],
)
def test_other_files_are_refused_by_name(change, cause, onnx_file):
    model = onnx.load(onnx_file)
    card = json.loads(model.metadata_props[0].value)
    onnx.helper.set_model_props(model, {"modekit": json.dumps(card | change)} if change else {})
    onnx.save(model, "other.onnx")
    with pytest.raises(InputError, match=f"other.onnx {cause}"):
        Predictor("other.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cuda", "tensorrt"])
def test_a_gpu_that_is_missing_is_an_error(device, process, onnx_file, paths, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    running = process("predict", onnx_file, paths[0], "--device", device)
    out, err = running.communicate()
    assert (running.returncode, out) == (2, "") and f"Cannot run on {device}: " in err


def test_doctor(cli, monkeypatch):
    def findings():
        return {found["name"]: found for found in cli("doctor", "--json").json["findings"]}

    assert all(
        findings()[name]["works"]
        for name in ("training on cpu", "predicting on cpu", "ONNX Runtime")
    )
    monkeypatch.setattr(runtime, "installed_builds", lambda: ["onnxruntime", "onnxruntime-gpu"])
    assert "pip uninstall" in findings()["ONNX Runtime"]["detail"]
    assert cli("doctor").status == 1


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("device", ["cuda", "tensorrt"])
def test_gpu_providers_score_as_the_run(device, precision, good_run, shapes):
    if device == "tensorrt" and not runtime.is_installed(device):
        pytest.skip("TensorRT is not installed")
    path = export(good_run.run, out="m.onnx", precision=precision).path
    predictor = Predictor(path, device=device)
    accuracy = evaluate(predictor, shapes / "fog").accuracy
    assert predictor.device == device and accuracy == pytest.approx(
        good_run.target_accuracy, abs=0.02
    )
