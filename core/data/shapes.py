"""A small data set that needs no download: the same shapes in several styles."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from modekit.core.scores import Floats

SHAPES = ("cross", "disc", "square", "triangle")
_SIDE = 64

Generator = np.random.Generator
Look = tuple[Floats, Floats]  # the shape's colours and the ground's, each [side, side, 3] or [3]


def _chalk(random: Generator) -> Look:
    return random.uniform(0.7, 1, 3), random.uniform(0, 0.2, 3)


def _paint(random: Generator) -> Look:
    blotches = Image.fromarray(random.integers(0, 110, (4, 4, 3), np.uint8))
    ground = np.asarray(blotches.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)) / 255
    return random.permutation([1, random.uniform(0.5, 1), random.uniform(0.3, 1)]), ground


def _stripes(random: Generator) -> Look:
    direction = random.normal(0, 0.4, 2)
    wave = np.sin(np.tensordot(direction, np.indices((_SIDE, _SIDE)), 1))[..., None]
    return random.uniform(0.75, 0.95, 3) + 0.05 * wave, random.uniform(0.2, 0.6, 3) + 0.12 * wave


def _fog(random: Generator) -> Look:
    ground = random.uniform(0.5, 0.75) + random.normal(0, 0.06, (_SIDE, _SIDE, 3))
    return ground + random.uniform(0.08, 0.2), ground


def _ink(random: Generator) -> Look:
    """The only style whose shapes are darker than their ground."""
    rules = np.sin(random.uniform(0.4, 0.7) * np.indices((_SIDE, _SIDE))[0])[..., None] > 0.6
    paper = random.uniform(0.7, 0.95, 3) - 0.35 * rules + random.normal(0, 0.05, (_SIDE, _SIDE, 3))
    return paper - random.uniform(0.1, 0.25, 3), paper


STYLES: dict[str, Callable[[Generator], Look]] = {
    "chalk": _chalk,
    "fog": _fog,
    "paint": _paint,
    "stripes": _stripes,
    "ink": _ink,
}
LIGHT_ON_DARK = ("chalk", "fog", "paint", "stripes")


def _mask(shape: str, random: Generator) -> Floats:
    side = 2 * _SIDE  # drawn large, for smooth edges
    canvas = Image.new("L", (side, side))
    pen = ImageDraw.Draw(canvas)
    x, y = (side * random.uniform(0.42, 0.58, 2)).tolist()
    radius = side * random.uniform(0.25, 0.36)
    if shape == "disc":
        pen.circle((x, y), 0.85 * radius, fill=255)
    elif shape == "cross":
        for dx, dy in ((radius, radius / 4), (radius / 4, radius)):
            pen.rectangle((x - dx, y - dy, x + dx, y + dy), fill=255)
    else:
        pen.regular_polygon((x, y, radius), 4 if shape == "square" else 3, fill=255)
    canvas = canvas.rotate(random.uniform(-20, 20), Image.Resampling.BILINEAR).reduce(2)
    return np.asarray(canvas, np.float32)[..., None] / 255


def draw_shape(shape: str, style: str, random: Generator) -> Image.Image:
    figure, ground = STYLES[style](random)
    mask = _mask(shape, random)
    pixels = (mask * figure + (1 - mask) * ground).clip(0, 1)
    return Image.fromarray((255 * pixels).round().astype(np.uint8))


def draw_shapes(
    root: Path, each: int = 100, seed: int = 0, styles: Iterable[str] = LIGHT_ON_DARK
) -> None:
    """Write `<style>/<shape>/` folders with `each` images."""
    random = np.random.default_rng(seed)
    for style in styles:
        for shape in SHAPES:
            folder = root / style / shape
            folder.mkdir(parents=True)
            for number in range(each):
                draw_shape(shape, style, random).save(folder / f"{number:04}.png")
