"""The defaults that follow from the sources."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import save_file

from modekit.core import ModekitError
from modekit.train import load_run, train


def settings_of(result):
    return load_run(result.run).settings


@pytest.mark.slow
def test_ordinary_classes_change_nothing(quick, shapes):
    found = settings_of(quick(shapes))
    assert (found.data.balance, found.select_by) == ("none", "last")
    assert settings_of(quick(shapes, settings={"data.validation": 0.5})).select_by == "accuracy"
    assert (found.augment.flip, found.augment.jitter, found.options["keep"]) == (True, 0.4, [])


@pytest.mark.slow
def test_left_and_right_are_not_flipped(quick, put):
    data = put(*(f"turn {side}/{n}.png" for side in ("left", "right") for n in range(4)))
    parent = quick().run
    assert not settings_of(quick(data)).augment.flip
    assert not settings_of(quick(data, init=parent)).augment.flip
    assert settings_of(quick(data, settings={"augment.flip": True})).augment.flip


@pytest.mark.slow
def test_a_rare_class_is_learned(shapes, cli):
    for domain in shapes.iterdir():
        shutil.copytree(domain / "disc", f"data/disc/{domain.name}")
    Path("data/cross").mkdir()
    for path in sorted(shapes.glob("paint/cross/*"))[:8]:
        shutil.copy(path, "data/cross")
    small = "--method erm --backbone convnet --size 16 --steps 80 --layout classes --out run"
    assert "disc has 160 images, and cross 8" in cli("train", "data", *small.split()).err
    found = load_run("run").settings
    assert (found.data.balance, found.select_by) == ("classes", "last")
    predictions = load_run("run").predict(shapes / "paint/cross")
    assert sum(each.label == "cross" for each in predictions) > 20


@pytest.fixture
def fruit():
    random = np.random.default_rng(0)
    for name, colour in (("ripe", (200, 50, 40)), ("unripe", (60, 170, 50))):
        Path("fruit", name).mkdir(parents=True)
        for number in range(40):
            pixels, (top, left) = random.integers(100, 120, (32, 32, 3)), random.integers(2, 14, 2)
            pixels[top : top + 16, left : left + 16] = colour + random.integers(-30, 30, 3)
            Image.fromarray(pixels.astype(np.uint8)).save(f"fruit/{name}/{number}.png")
    return "fruit"


def test_classes_that_differ_in_colour_alone_keep_it(quick, fruit, interrupt_at):
    interrupt_at(1)
    with pytest.raises(ModekitError):
        quick(fruit, out="run")
    model = load_run(
        train(
            fruit, out="run", resume=True, preset="cpu", size=16, lr=1e-3, settings={"share": 1}
        ).run
    )
    assert (model.settings.options["keep"], model.settings.augment.jitter) == (["colour"], 0)
    assert "tones" not in model.explorer().names
    shortcut = settings_of(quick(fruit, settings={"augment.keep_colour": False}))
    assert (shortcut.options["keep"], shortcut.augment.jitter) == ([], 0.4)


@pytest.mark.parametrize(("greyed", "stain"), [("*", 0), ("[0-4]*", 1)])
def test_grey_sources_get_no_stain_on_every_image(quick, fruit, greyed, stain):
    parent = quick(fruit, settings={"stain": "auto", "augment.keep_colour": False})
    assert settings_of(parent).options["stain"] == 1
    for path in Path(fruit).glob(f"*/{greyed}"):
        image = Image.open(path).convert("L").convert("RGB")
        image.putpixel((0, 0), (255, 0, 0))  # a mark
        image.save(path)
    assert settings_of(quick(fruit, settings={"stain": "auto"})).options["stain"] == stain
    assert settings_of(quick(fruit, init=parent.run)).options["stain"] == stain
    assert settings_of(quick(fruit, settings={"stain": 1})).options["stain"] == 1


def test_keeping_the_colour_stops_the_jitter_too(quick):
    assert settings_of(quick(settings={"keep": "colour"})).augment.jitter == 0


def test_classes_are_drawn_evenly_from_each_source(quick, shapes):
    for style, counts in {"paint": (40, 12), "chalk": (12, 40)}.items():
        for shape, count in zip(("disc", "cross"), counts, strict=True):
            Path("data", style, shape).mkdir(parents=True)
            for path in sorted(shapes.glob(f"{style}/{shape}/*"))[:count]:
                shutil.copy(path, f"data/{style}/{shape}")
    assert settings_of(quick("data")).data.balance == "both"


def test_the_head_is_fitted_before_the_first_step(quick, shapes, good_run):
    backbone = load_run(good_run.run).method.classifier.backbone
    save_file({k: v.contiguous() for k, v in backbone.state_dict().items()}, "weights.safetensors")
    start = {"model.weights": "weights.safetensors", "data.validation": 0.3}
    frozen = {"sources": "paint", "method": "erm", "size": 32, "steps": 1, "lr": 1e-9, "seed": 1}
    fitted, random = (
        quick(shapes, settings=start | {"model.fit_head": fits}, **frozen).validation_accuracy
        for fits in (True, False)
    )
    assert fitted > 0.8 > 0.5 > random
