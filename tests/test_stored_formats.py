"""What format 1 stored must open for ever. Never make these fixtures again: add newer ones."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from modekit.core import InputError, formats, load_image
from modekit.export import export
from modekit.infer import Predictor
from modekit.theory import diagnose
from modekit.theory.from_run import bound
from modekit.train import load_run, train
from modekit.train.sweep import sweep, table

FIXTURES = Path(__file__).parent / "fixtures" / "format-1"


@pytest.mark.parametrize(
    "opened",
    [
        lambda: load_run(FIXTURES / "run", device="cpu"),
        lambda: Predictor(FIXTURES / "model.onnx", device="cpu"),
        lambda: Predictor(export(FIXTURES / "run", out="again.onnx").path, device="cpu"),
    ],
    ids=["run", "onnx", "exported again"],
)
def test_format_1_gives_its_old_answers(opened, shapes):
    model, expected = opened(), json.loads((FIXTURES / "expected.json").read_text())
    images = np.stack([load_image(FIXTURES / name, model.card.frame) for name in expected])
    np.testing.assert_allclose(model.probabilities(images), list(expected.values()), atol=1e-4)
    assert model.card.classes == ("cross", "disc", "square", "triangle")
    assert diagnose(model, shapes / "paint").nearest == "paint"


@pytest.mark.parametrize(
    ("rule", "draw", "accuracy"), [("validation", 1, 81 / 320), ("oracle", 0, 78 / 320)]
)
def test_a_sweep_of_format_1_gives_its_old_table(rule, draw, accuracy):
    [row] = table(FIXTURES / "sweep", select=rule).rows
    assert (row.chosen[0].draw, row.mean.mean, row.mean.complete) == (draw, accuracy, True)


@pytest.fixture
def old_answers():
    """Copies the runs of several methods here, with their images, and checks a model's answers."""
    shutil.copytree(FIXTURES / "methods", ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())

    def check(name, model, tolerance=1e-4):
        paths = (f"images/paint/{shape}/0.png" for shape in ("cross", "disc"))
        images = np.stack([load_image(path, model.card.frame) for path in paths])
        np.testing.assert_allclose(model.probabilities(images), expected[name], atol=tolerance)

    return check


@pytest.mark.parametrize(
    ("name", "style", "beta"),
    [
        ("ccfp", "FourierStyle", 0),
        ("cnsn", "FourierStyle", 0),
        ("fact", "FourierStyle", 0),
        ("mode-a", "AdaINStyle", 0.4),
        ("renamed", "FourierStyle", 0.6),
    ],
)
def test_each_kind_of_run_opens_and_is_diagnosed(name, style, beta, old_answers, shapes):
    Path("own.py").unlink()
    before = {path: path.read_bytes() for path in Path(name).iterdir()}
    old_answers(name, model := load_run(name, device="cpu"))
    found = bound(model, target=shapes / "fog", samples=10)
    assert (found.style, found.beta) == (style, beta) and found.bound > 0
    assert before == {path: path.read_bytes() for path in Path(name).iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ccfp", "cnsn"])
def test_inserted_modules_of_format_1_are_exported(name, old_answers):
    old_answers(name, Predictor(export(name).path, device="cpu"))


def test_a_changed_network_of_format_1_still_asks_for_its_code(old_answers):
    with pytest.raises(InputError, match="changes the network"):
        load_run("deeper")
    old_answers("deeper", load_run("deeper", device="cpu", method="own.py:Deeper"))


@pytest.mark.parametrize("name", ["stopped-cnsn", "stopped-fact", "stopped-swad"])
def test_a_stopped_run_of_format_1_ends_where_it_would_have(name, old_answers):
    assert train("images", out=name, resume=True).resumed_from_step == 3
    old_answers(name, load_run(name, device="cpu"), 1e-3)  # another processor rounds otherwise


def test_a_sweep_keeps_what_it_took_over_from_a_parent(old_answers):
    settings = {"init": "fact", "steps": 2, "device": "cpu", "data.cache": "off"}
    asked = {"methods": "erm", "targets": "paint", "seeds": 2, "dry_run": True}
    result = sweep("images", out="sweep-from-parent", settings=settings, **asked)
    assert (result.runs, result.finished) == (2, 1)


def test_only_the_run_has_a_new_format(good_run, onnx_file):
    assert json.loads((good_run.run / "run.json").read_text())["format"] == 2
    assert Predictor(onnx_file).card.format == 1


def test_a_newer_run_is_refused_by_name(good_run):
    path = Path(shutil.copytree(good_run.run, "run"), "run.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": formats.RUN_FORMAT + 1}))
    with pytest.raises(InputError, match="Install a newer modekit"):
        load_run("run")
