"""Accuracy on runs' own validation images, made dark, blurred or noisy.

    python benchmarks/corrupted.py RUN...

It prints a JSON line for each run. No family of MODE-X changes an image in these ways.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.ndimage import convolve

from modekit.core.images import Pixels
from modekit.train import load_run
from modekit.train.runs.images import RunImages

_IMAGES = 400


def dark(images: Pixels) -> Pixels:
    """A lamp in one corner: the light falls from a half to a twentieth."""
    height, width = images.shape[1:3]
    light = np.add.outer(np.linspace(0.25, 0.025, height), np.linspace(0.25, 0.025, width))
    return (images * light[..., None]).astype(np.uint8)


def blurred(images: Pixels) -> Pixels:
    """A diagonal shake, over a twelfth of the height."""
    length = max(3, images.shape[1] // 12)
    return convolve(images, (np.eye(length) / length)[None, ..., None])


def noisy(images: Pixels) -> Pixels:
    """One value in ten is stuck at black or at white."""
    draws = np.random.default_rng(0).random(images.shape)
    return np.where(draws < 0.1, 255 * (draws < 0.05), images).astype(np.uint8)


CORRUPTIONS: list[Callable[[Pixels], Pixels]] = [dark, blurred, noisy]


def score(run: Path) -> dict[str, object]:
    model = load_run(run)
    images = RunImages(model.run, model.card.frame).required()
    rows = np.random.default_rng(0).permutation(images.validation)[:_IMAGES]
    pixels, accuracies = images.pixels(rows), {}
    for corrupt in CORRUPTIONS:
        batches = np.array_split(corrupt(pixels), len(rows) // 32 + 1)
        predicted = np.concatenate([model.probabilities(batch).argmax(1) for batch in batches])
        accuracies[corrupt.__name__] = float(np.mean(predicted == images.labels[rows]))
    return {"run": run.name, "images": len(rows), **accuracies}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    for each in parser.parse_args().runs:
        print(json.dumps(score(each)), flush=True)
