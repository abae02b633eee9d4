"""What colour means in the sources: whether they have any, and which classes it alone separates."""

from collections.abc import Sequence
from itertools import combinations
from statistics import fmean

import numpy as np

from modekit.core.images import Pixels
from modekit.core.scores import Floats, Integers
from modekit.train.data.separation import class_samples, separation
from modekit.train.data.sources import Sources

_IMAGES_A_CLASS = 60
_BY_COLOUR, _BY_SHAPE = 0.95, 0.75  # accuracies on a pair of classes, where chance has 0.5
_MOVED_HUES = 0.25  # less may be more of one stain, which a site changes too
_SIDE, _CELLS, _HUES = 32, 4, 12
_IMAGES_FOR_GREY = 100
_ROUNDING = 4  # grey levels between a grey pixel's channels, after compression
_MARKED = 0.01  # of the pixels, such as a coloured scale bar on a grey image


def are_grey(sources: Sources) -> bool:
    images = (sources.pixels[row] for row in sources.training_by_id[:_IMAGES_FOR_GREY, None])
    return fmean((np.ptp(image, axis=3) > _ROUNDING).mean() for image in images) < _MARKED


def colour_pairs(sources: Sources) -> list[tuple[str, str]]:
    """The pairs of classes that their colours tell apart and their edges do not."""
    samples = class_samples(sources, _IMAGES_A_CLASS)
    features = {name: _features(sources.pixels[rows]) for name, rows in samples.items()}
    return [
        (first, second)
        for first, second in combinations(features, 2)
        if _differ_in_colour_alone(*zip(features[first], features[second], strict=True))
    ]


def _differ_in_colour_alone(hues: Sequence[Floats], edges: Sequence[Floats]) -> bool:
    first, second = (each.mean(axis=0) for each in hues)
    return (
        np.abs(first - second).sum() / 2 >= _MOVED_HUES
        and separation(*map(np.sqrt, hues)) >= _BY_COLOUR
        and separation(*edges) < _BY_SHAPE
    )


def _features(images: Pixels) -> tuple[Floats, Floats]:
    """Each image's share of each hue, and where its edges lie and run, whatever their colour."""
    rows, columns = (np.linspace(0, side - 1, _SIDE + 1).astype(int) for side in images.shape[1:3])
    small = images[:, rows][:, :, columns].astype(np.float32)
    red, green, blue = np.moveaxis(small, 3, 0)
    chroma = red - green + 1j * (red + green - 2 * blue) / 3**0.5
    hues = _histogram(np.angle(chroma) / (2 * np.pi), np.abs(chroma), _HUES).mean(axis=(1, 2))

    down, right = np.diff(small, axis=1)[:, :, 1:], np.diff(small, axis=2)[:, 1:]
    doubled = ((right + 1j * down) ** 2).sum(axis=3)  # an edge and its negative run alike
    # Only the strongest count, and all alike, as an edge's contrast depends on the colours.
    strong = np.abs(doubled) > np.quantile(np.abs(doubled), 0.85, axis=(1, 2), keepdims=True)
    edges = _histogram(np.angle(doubled) / (2 * np.pi), strong.astype(np.float32), 4)
    cells = edges.reshape(-1, _CELLS, _SIDE // _CELLS, _CELLS, _SIDE // _CELLS, 4).mean(axis=(2, 4))
    cells /= cells.sum(axis=(1, 2, 3), keepdims=True).clip(min=1e-6)
    spread = np.sort(cells.sum(axis=3).reshape(len(cells), -1))
    hues /= hues.sum(axis=1, keepdims=True).clip(min=1e-6)
    return hues, np.hstack([cells.reshape(len(cells), -1), cells.sum(axis=(1, 2)), spread])


def _histogram(turns: Floats, weights: Floats, bins: int) -> Floats:
    nearest: Integers = np.round(turns * bins).astype(int) % bins
    return (nearest[..., None] == np.arange(bins)) * weights[..., None]
