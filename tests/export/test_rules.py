"""Files that flag unknown and uncertain images, and their way into Triton."""

import csv
import errno
import io
import shutil
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from google.protobuf import text_format
from PIL import Image
from scipy.spatial.distance import cdist
from starlette.testclient import TestClient
from tritonclient.grpc import model_config_pb2 as schema

from modekit.core import InputError, evaluate
from modekit.core.evaluation.rules import threshold_for
from modekit.core.model import unit_rows
from modekit.core.predictions import Predictions
from modekit.export import export, novelty, triton
from modekit.infer import Predictor, predict
from modekit.infer.server import create_app
from modekit.train.runs.features import balanced_sample


@pytest.fixture(scope="module")
def site(few_shapes, tmp_path_factory):
    """New images in a source's style, and a class that the model lacks."""
    root = shutil.copytree(few_shapes / "paint", tmp_path_factory.mktemp("site") / "paint")
    (root / "grid").mkdir()
    for step in range(5, 15):
        lines = (np.indices((64, 64)) % step < 2).any(axis=0)
        Image.fromarray(lines).save(root / "grid" / f"{step}.png")
    return root


@pytest.fixture(scope="module")
def exported(good_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rules")
    options = {"unknown": True, "min_confidence": 0.9, "triton": folder / "models"}
    return export(good_run.run, out=folder / "my shapes.onnx", **options)


def test_predict_evaluate_and_the_server_flag_the_same_images(exported, site, cli):
    rows = predict(exported.path, site).predictions
    lacking = np.array([Path(row["path"]).parent.name == "grid" for row in rows])
    correct = np.array([Path(row["path"]).parent.name == row["label"] for row in rows])
    unknown, uncertain = (np.array([row[key] for row in rows]) for key in ("unknown", "uncertain"))
    assert unknown.tolist() == [row["novelty"] > exported.unknown_above for row in rows]
    assert uncertain.tolist() == [row["confidence"] < 0.9 for row in rows]

    result = evaluate(Predictor(exported.path), site)
    assert (result.images, result.unknown.images) == (20, 10) and result.unknown.auroc > 0.9
    assert result.unknown.detected == unknown[lacking].mean() > 0.5
    assert result.unknown.false_alarms == unknown[~lacking].mean() <= 0.15
    assert result.accepted.share == (~unknown & ~uncertain).mean()
    assert result.accepted.accuracy == correct[~unknown & ~uncertain].mean()
    assert "AUROC" in cli("evaluate", exported.path, site).out

    with TestClient(create_app(Predictor(exported.path))) as client:
        files = [("file", Path(row["path"]).read_bytes()) for row in rows]
        served = client.post("/predict", files=files).json()["predictions"]
        assert [row["unknown"] for row in served] == unknown.tolist()
        assert f"modekit_unknown_share {unknown.mean()}" in client.get("/metrics").text
        outputs = client.get("/v2/models/my_shapes").json()["outputs"]
        assert {"novelty", "unknown", "uncertain"} < {output["name"] for output in outputs}


def test_the_stored_threshold_is_a_default_and_rows_resume(exported, site, cli):
    rows = cli("predict", exported.path, site, "--min-confidence", 0).out
    assert {row["uncertain"] for row in csv.DictReader(io.StringIO(rows))} == {"false"}
    predict(exported.path, site / "disc", out="p.csv")
    assert predict(exported.path, site, out="p.csv", resume=True).resumed == 5


def test_the_triton_config_fits_its_schema_and_the_graph(exported):
    folder = exported.triton
    config = text_format.Parse((folder / "config.pbtxt").read_text(), schema.ModelConfig())
    session = onnxruntime.InferenceSession(
        folder / "1/model.onnx", providers=["CPUExecutionProvider"]
    )
    types = {schema.TYPE_UINT8: "tensor(uint8)", schema.TYPE_FP32: "tensor(float)"}
    assert [(e.name, types[e.data_type], e.dims) for e in [*config.input, *config.output]] == [
        (end.name, end.type, end.shape[1:]) for end in session.get_inputs() + session.get_outputs()
    ]
    assert config.name == folder.name == "my_shapes" and config.HasField("dynamic_batching")
    assert float(config.parameters["unknown_above"].string_value) == exported.unknown_above
    labels = (folder / config.output[0].label_filename).read_text().splitlines()
    assert labels == ["cross", "disc", "square", "triangle"]
    assert [path.name for path in folder.parent.iterdir()] == ["my_shapes"]


def test_bad_requests_are_refused_before_any_work(exported, good_run, cli):
    for options, cause in [
        (["--accuracy", 95], "such as 0.95"),
        (["--accuracy", 0.9, "--min-confidence", 0.5], "leave out --min-confidence"),
        (["--labelled", "site"], "needs --accuracy"),
        (["--false-alarms", 0.1], "is for --unknown"),
        (["--out", "my_shapes.onnx", "--triton", exported.triton.parent], "my_shapes exists"),
    ]:
        refused = cli("export", good_run.run, *options)
        assert refused.status == 2 and cause in refused.err and "Tracing" not in refused.err


@pytest.mark.slow
def test_a_threshold_for_an_accuracy_ships_with_the_file(good_run, shapes, cli, traced_once):
    for style in ("paint", "fog"):
        shutil.copytree(shapes / style, f"site/{style}")
    options = ["--out", "m.onnx", "--labelled", "site", "--json"]
    refused = cli("export", good_run.run, "--accuracy", 0.999, *options)
    assert refused.status == 2 and "on these 160 labelled" in refused.err  # paint is a source
    assert not Path("m.onnx").exists()
    result = cli("export", good_run.run, "--accuracy", 0.8, *options).json
    predictor = Predictor("m.onnx")
    assert predictor.card.min_confidence == result["min_confidence"] and predictor.card.format == 2
    assert evaluate(predictor, shapes / "fog").accepted.accuracy > 0.8
    assert len(predictor._session.get_outputs()) == 1


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_lower_precisions_keep_the_rule(precision, exported, good_run, site, traced_once):
    path = export(good_run.run, out="m.onnx", precision=precision, tolerance=1, unknown=True).path
    lower, full = (predict(file, site).predictions for file in (path, exported.path))
    novelties = [row["novelty"] for row in full]
    assert [row["novelty"] for row in lower] == pytest.approx(novelties, abs=0.02)


def test_the_wanted_accuracy_holds_on_new_images():
    """Confidence is uniform from 0.5 to 1 and calibrated, so from t the accuracy is (1 + t) / 2."""
    random, reached = np.random.default_rng(0), []
    for _ in range(100):
        confidence = random.uniform(0.5, 1, 1000)
        labels = (random.random(1000) > confidence).astype(int)
        found = Predictions.of(np.stack([confidence, 1 - confidence], axis=1), labels)
        reached.append((1 + threshold_for(0.85, found)) / 2)
    assert np.mean(np.array(reached) >= 0.85) >= 0.975 and np.mean(reached) < 0.9
    with pytest.raises(InputError, match="The most is 47.8%"):  # 0.025 ** (1 / 5)
        threshold_for(0.9, Predictions.of(np.tile([1.0, 0], (5, 1)), np.zeros(5, int)))


@pytest.mark.slow
@pytest.mark.parametrize(("images", "accuracy"), [(300, 0.9), (2000, 0.8)])
def test_an_accuracy_that_no_threshold_has_is_rarely_assured(images, accuracy):
    """The worst case: at every confidence the accuracy is just short of the wanted one."""
    random, assured = np.random.default_rng(0), 0
    for _ in range(400):
        confidence = random.uniform(0.5, 1, images)
        labels = (random.random(images) > accuracy - 1e-6).astype(int)
        found = Predictions.of(np.stack([confidence, 1 - confidence], axis=1), labels)
        with suppress(InputError):
            assured += threshold_for(accuracy, found) > 0
    assert assured <= 0.025 * 400


def test_a_flawless_sample_pays_nothing_for_the_tries():
    confidence = np.linspace(0.6, 1, 72)
    found = Predictions.of(np.stack([confidence, 1 - confidence], axis=1), np.zeros(72, int))
    assert threshold_for(0.95, found) == pytest.approx(0.6, abs=1e-5)
    with pytest.raises(InputError, match="The most is 94.9%"):
        threshold_for(0.95, found[np.arange(1, 72)])


def test_false_alarms_that_the_sample_cannot_assure_are_refused(good_run, cli):
    refused = cli("export", good_run.run, "--unknown", "--false-alarms", 0.001, "--out", "m.onnx")
    assert refused.status == 2 and "takes 999 validation images" in refused.err
    least = float(refused.err.split("Give ")[1].split()[0])
    assert novelty._assured(least, 144) == least == pytest.approx(1 / 145, abs=1e-6)
    assert (novelty._assured(None, 9), novelty._assured(None, 19)) == (0.1, 0.05)
    scores = np.random.default_rng(0).random((4000, 20))
    alarms = np.mean([new > novelty._upper_quantile(np.array(old), 0.05) for new, *old in scores])
    assert alarms == pytest.approx(0.05, abs=0.01)


@pytest.mark.parametrize("own_volume", [False, True])
def test_triton_never_sees_a_stray_folder(own_volume, exported, monkeypatch):
    copy, rename, seen = shutil.copyfile, Path.rename, set()

    def watched(*paths):
        seen.update(path.name for path in Path("models").iterdir())
        return copy(*paths)

    def across_volumes(path, to):
        if own_volume and to == folder:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return rename(path, to)

    monkeypatch.setattr(shutil, "copyfile", watched)
    monkeypatch.setattr(Path, "rename", across_volumes)
    folder = triton.place_in(Path("models"), Path("m.onnx"))
    triton.write_model(folder, exported.path, Predictor(exported.path).card)
    assert seen == ({"m"} if own_volume else set())
    assert {path.name for path in Path().rglob("*")} == {
        *("models", "m", "config.pbtxt", "labels.txt", "1", "model.onnx")
    }


def test_novelty_is_the_shrunk_mahalanobis_distance_to_the_nearest_class():
    random = np.random.default_rng(0)
    labels = random.choice([1, 4, 5], 200)
    features = unit_rows(random.normal(size=(200, 6)) * range(1, 7) + 9 * np.eye(6)[labels])
    means = {label: features[labels == label].mean(axis=0) for label in (1, 4, 5)}
    covariance = np.cov([row - means[y] for row, y in zip(features, labels, strict=True)], rowvar=0)
    shrunk = 0.9 * np.eye(6) + 0.1 * covariance / covariance.diagonal().mean()
    expected = cdist(features, [*means.values()], "mahalanobis", VI=np.linalg.inv(shrunk))
    found = novelty.Novelty(features, labels).scores(7 * features.astype(np.float32))
    np.testing.assert_allclose(found, expected.min(axis=1), atol=1e-5)
    alone = np.eye(3, dtype=np.float32)  # one image a class, and so no covariance
    assert novelty.Novelty(alone, np.arange(3)).scores(alone) == pytest.approx([0] * 3, abs=1e-6)


def test_a_source_is_held_out_only_with_the_classes_that_others_have():
    images = SimpleNamespace(labels=np.array([0, 1, 0, 0, 1, 0]), domains=np.array([0, 0, 1] * 2))
    folds = novelty._held_out_sources(images, np.arange(3), np.arange(3, 6))
    assert [(others.tolist(), own.tolist()) for others, own in folds] == [([2], [0]), ([0, 1], [2])]
    images.domains[:] = 0
    assert not list(novelty._held_out_sources(images, np.arange(3), np.arange(3, 6)))


def test_a_sample_keeps_the_rare_classes_whole():
    images = SimpleNamespace(labels=np.repeat([0, 1, 2], [100, 3, 50]), domains=np.zeros(153, int))
    rows = balanced_sample(images, np.arange(153), 23)
    assert np.bincount(images.labels[rows]).tolist() == [10, 3, 10]
