"""Where a model looked, by occlusion (Zeiler and Fergus, 2014).

That needs only the model's answers, so it is the same for a convolutional network and a
transformer, and for a run and an ONNX file.
"""

from itertools import product

import numpy as np
from PIL import Image

from modekit.core.images import Pixels
from modekit.core.model import Model
from modekit.core.scores import Floats

_CELLS = 8  # along each side. A patch covers two by two of them
_BATCH = 10


def heat_map(model: Model, image: Pixels, label: int) -> Floats:
    """`[height, width]`, from 0 to 1: how far hiding each place lowers the odds of a class."""
    height, width = image.shape[:2]
    rows, columns = (
        np.linspace(0, side, _CELLS + 1).round().astype(int) for side in (height, width)
    )
    # Patches reach over the edge, so that every cell is hidden equally often.
    spans = [(max(end - 2, 0), min(end, _CELLS)) for end in range(1, _CELLS + 2)]
    patches = list(product(spans, repeat=2))
    versions = np.repeat(image[None], len(patches) + 1, axis=0)
    colour = np.median(image, axis=(0, 1))
    for version, ((top, bottom), (left, right)) in zip(versions[1:], patches, strict=True):
        version[rows[top] : rows[bottom], columns[left] : columns[right]] = colour
    batches = np.split(versions, range(_BATCH, len(versions), _BATCH))
    odds = np.concatenate([_log_odds(model.probabilities(batch), label) for batch in batches])
    cells = np.zeros((_CELLS, _CELLS), np.float32)
    for drop, ((top, bottom), (left, right)) in zip(odds[0] - odds[1:], patches, strict=True):
        cells[top:bottom, left:right] += drop
    smooth = Image.fromarray(cells).resize((width, height), Image.Resampling.BICUBIC)
    heat = np.asarray(smooth).clip(min=0)
    return heat / (heat.max() or 1)


def overlay(image: Pixels, heat: Floats) -> Pixels:
    """The image in dim grey, glowing from red to yellow where it is hot."""
    from matplotlib import colormaps

    grey, weight = 0.7 * image.mean(axis=2, keepdims=True), 0.75 * heat[..., None]
    glow = 255 * colormaps["autumn"](heat**2)[..., :3]
    return np.asarray((1 - weight) * grey + weight * glow, np.uint8)


def _log_odds(probabilities: Floats, label: int) -> Floats:
    """Where a probability has rounded to 1, the sum of the others still moves."""
    tiny = np.finfo(np.float32).tiny
    others = np.delete(probabilities, label, axis=1).sum(axis=1)
    return np.log(probabilities[:, label] + tiny) - np.log(others + tiny)
