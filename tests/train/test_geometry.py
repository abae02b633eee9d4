"""Mirrors, turns and zooms, and the test of whether they keep the labels."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import modekit
from modekit.core import ModekitError
from modekit.train import load_run, train
from modekit.train.styles.families.geometry import Scale, Turns, moved, rotations, warped

OUTLINES = {
    "arrow": [1, 0.2 + 0.7j, 0.2 + 0.25j, -1 + 0.25j, -1 - 0.25j, 0.2 - 0.25j, 0.2 - 0.7j],
    "square": [1, 1j, -1, -1j],
    "triangle": [1, -0.5 + 0.87j, -0.5 - 0.87j],
    "disc": np.exp(1j * np.arange(25) / 4),
}


def draw(root, classes, each=50, seed=0):
    """A class is an outline, an angle in degrees or None for any, and a radius."""
    random = np.random.default_rng(seed)
    for label, (outline, angle, radius) in enumerate(classes):
        Path(root, f"kind {'ab'[label]}").mkdir(parents=True)
        for number in range(each):
            turn = random.uniform(0, 360) if angle is None else angle + random.uniform(-8, 8)
            points = np.array(OUTLINES[outline]) * np.exp(1j * math.radians(turn))
            points = points * radius * random.uniform(0.9, 1.1) + complex(
                *random.uniform(0.35, 0.65, 2)
            )
            image = Image.new("RGB", (96, 96), tuple(random.integers(0, 110, 3)))
            corners = [(96 * point.real, 96 * point.imag) for point in points]
            ImageDraw.Draw(image).polygon(corners, tuple(random.integers(140, 255, 3)))
            image.resize((48, 48)).save(f"{root}/kind {'ab'[label]}/{number}.png")
    return root


def test_a_turn_keeps_a_circle_round_in_a_wide_frame():
    rows, columns = torch.meshgrid(torch.arange(32) - 15.5, torch.arange(64) - 31.5, indexing="ij")
    disc = (8 - rows.hypot(columns)).clamp(0, 1).expand(4, 3, -1, -1)
    assert (moved(disc, [Turns()]) - disc)[..., 16:48].abs().max() < 0.3
    square = torch.rand(2, 3, 8, 8)
    turned = warped(square, rotations(torch.full([2], math.pi / 2)))
    torch.testing.assert_close(turned, square.rot90(1, (2, 3)))


def test_the_scale_goes_both_ways():
    torch.manual_seed(0)
    factors = Scale().matrices(torch.ones(999, 3, 8, 8), torch.ones(999, 1, 1, 1))[:, 0, 0]
    assert [factors.min(), factors.median(), factors.max()] == pytest.approx(
        [1 / 1.7, 1, 1.7], 0.05
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("classes", "flip", "geometry"),
    [
        ([("triangle", None, 0.25), ("disc", None, 0.25)], True, ["scale", "turns"]),
        ([("arrow", 0, 0.25), ("arrow", 180, 0.25)], False, ["scale"]),
        ([("arrow", 0, 0.25), ("triangle", 0, 0.25)], False, ["scale"]),
        ([("arrow", 90, 0.25), ("arrow", 270, 0.25)], True, ["scale"]),
        ([("square", 0, 0.25), ("square", 45, 0.25)], True, ["scale"]),
        ([("disc", None, 0.15), ("disc", None, 0.21)], True, ["turns"]),
    ],
)
def test_the_sources_tell_what_keeps_the_label(classes, flip, geometry, quick):
    found = load_run(quick(draw("data", classes), size=32, steps=1).run).settings
    assert (found.augment.flip, found.options["geometry"]) == (flip, geometry)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parents", "classes", "geometry"),
    [
        ("scale", [("disc", None, 0.15), ("disc", None, 0.21)], []),
        ("scale", [("triangle", None, 0.25), ("disc", None, 0.25)], ["scale"]),
        ("turns", [("triangle", None, 0.25), ("disc", None, 0.25)], ["turns"]),
    ],
)
def test_a_run_has_what_its_parent_and_its_sources_both_allow(parents, classes, geometry, quick):
    parent = quick(size=32, steps=1, settings={"geometry": parents}).run
    found = load_run(quick(draw("data", classes), size=32, steps=1, init=parent).run).settings
    assert found.options["geometry"] == geometry


@pytest.mark.slow
def test_arrows_are_learned_without_a_flag(cli):
    classes = [("arrow", 0, 0.3), ("arrow", 180, 0.3)]
    small = ["--backbone", "convnet", "--size", 24, "--steps", 250, "--batch-size", 16]
    done = cli("train", draw("data", classes), *small, "--out", "run")
    assert "No mirrors, as kind a and kind b are told apart in" in done.err
    assert modekit.load("run").evaluate(draw("other", classes, seed=1)).accuracy > 0.95


def test_keep_overrules_the_sources_and_resumes(quick, interrupt_at):
    data = draw("data", [("triangle", None, 0.25), ("disc", None, 0.25)], each=15)
    interrupt_at(1)
    asked = {"keep": "orientation,size", "augment.flip": True, "augment.crop": 0.5}
    with pytest.raises(ModekitError):
        quick(data, out="run", settings=asked)
    found = load_run(train(data, out="run", resume=True, settings=asked).run).settings
    assert (found.options["geometry"], found.augment.flip, found.augment.crop) == ([], False, 1)


def test_named_geometry_moves_every_image(build):
    method, _, batch = build("mode-x", geometry="scale,turns")
    assert (method.at_another_site(batch).images != batch.images).flatten(1).any(1).all()
    for settings in ({"geometry": "none"}, {"geometry": "turns", "keep": "orientation"}):
        assert build("mode-x", **settings)[0].at_another_site(batch).images is batch.images
