"""What format 1 stored must open for ever. Never make these fixtures again: add newer ones."""

import json
from pathlib import Path

import numpy as np
import pytest

from modekit.core import load_image
from modekit.export import export
from modekit.infer import Predictor
from modekit.theory import diagnose
from modekit.train import load_run
from modekit.train.sweep import table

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
