"""Predicting images that are in memory or on disk, alike for a run and an ONNX file."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from modekit.core.card import Card
from modekit.core.console import Bar
from modekit.core.data.dataset import Problem
from modekit.core.data.listing import list_images
from modekit.core.errors import InputError
from modekit.core.images import Frame, ImageSource, Pixels, load_image
from modekit.core.loading import batched, cores, is_blank, map_ahead
from modekit.core.model import Model, Probabilities, outputs_of
from modekit.core.predictions import warn_of_blank
from modekit.core.results import image_frame

if TYPE_CHECKING:
    from pandas import DataFrame

Images = ImageSource | Iterable[ImageSource]

_BATCH = 32


@dataclass(frozen=True)
class Prediction:
    """`probabilities` follows the card's classes. `path` is None for an image in memory.

    `label` is the likeliest class, unless the file has an operating point, and `confidence` is its
    probability. `uncertain` is None unless the file holds a threshold, and `novelty` and `unknown`
    are None unless it was exported with `--unknown`. A `blank` image decodes to nearly one colour.
    """

    path: str | None
    label: str
    confidence: float
    probabilities: Probabilities
    uncertain: bool | None = None
    novelty: float | None = None
    unknown: bool | None = None
    blank: bool = False

    def ranking(self, classes: tuple[str, ...], count: int) -> list[int]:
        """The first `count` classes: the label, and then the others by their probability."""
        order = np.argsort(-self.probabilities, kind="stable")[:count].tolist()
        first = order[0] if classes[order[0]] == self.label else classes.index(self.label)
        return [first, *(each for each in order if each != first)][:count]


class PredictionList(list[Prediction]):
    """A list with a `Prediction` for each image."""

    def __init__(self, predictions: Iterable[Prediction], classes: tuple[str, ...]) -> None:
        super().__init__(predictions)
        self.classes = classes

    def __repr__(self) -> str:
        first = [f"{each.label} {each.confidence:.2f}" for each in self[:3]]
        return f"PredictionList({len(self)} images: {', '.join(first + ['...'] * (len(self) > 3))})"

    def to_frame(self) -> "DataFrame":
        """A row for each image, with a column for each class's probability."""
        flags = ("uncertain", "novelty", "unknown")
        used = [name for name in flags if self and getattr(self[0], name) is not None]
        used += ["blank"] * any(each.blank for each in self)
        columns = {k: [getattr(p, k) for p in self] for k in ("path", "label", "confidence", *used)}
        return image_frame(columns, self.classes, [each.probabilities for each in self])


def predict_images(model: Model, images: Images) -> PredictionList:
    found = PredictionList((), model.card.classes)
    for paths, pixels in load_batches(images, model.card.frame, "Predicting"):
        pairs = zip(paths, predict_pixels(model, pixels), strict=True)
        found.extend(replace(prediction, path=path) for path, prediction in pairs)
    warn_of_blank([each.path or "an image" for each in found if each.blank], model.card.frame)
    return found


def predict_pixels(model: Model, images: Pixels) -> list[Prediction]:
    outputs = outputs_of(model, images)
    novelties = [None] * len(images) if outputs.novelty is None else outputs.novelty.tolist()
    labels = model.card.decide(outputs.probabilities).tolist()
    found = zip(outputs.probabilities, labels, novelties, map(is_blank, images), strict=True)
    return [_prediction(model.card, *each) for each in found]


def _prediction(
    card: Card, row: Probabilities, label: int, novelty: float | None, blank: bool
) -> Prediction:
    confidence = float(row[label])
    uncertain = None if card.min_confidence is None else card.is_uncertain(confidence)
    unknown = None if novelty is None or not card.unknown else novelty > card.unknown.threshold
    return Prediction(
        None, card.classes[label], confidence, row, uncertain, novelty, unknown, blank
    )


def load_batches(
    images: Images, frame: Frame, title: str
) -> Iterator[tuple[list[str | None], Pixels]]:
    """The paths, with None for an image in memory, and the pixels. A bad image raises."""

    def load(batch: list[ImageSource]) -> tuple[list[str | None], Pixels]:
        paths = [source if isinstance(source, str) else None for source in batch]
        return paths, np.stack([load_image(source, frame) for source in batch])

    with Bar(title, None, visible=False) as bar:
        for paths, pixels in map_ahead(load, batched(_each(images), _BATCH), min(cores(), 4)):
            yield paths, pixels
            bar.advance(len(paths))


def _each(images: Any) -> Iterator[ImageSource]:
    """A folder stands for its images, and a DataFrame for those of its column `path`."""
    if hasattr(images, "columns"):
        if "path" not in images.columns:
            raise InputError("The table has no column 'path'. Give the column of its images.")
        images = images["path"]
    if isinstance(images, str | os.PathLike) and Path(images).is_dir():
        problems: list[Problem] = []
        found = list(list_images([os.fspath(images)], problems))
        for problem in (each for each in problems if each.kind == "unreadable"):
            raise InputError(f"{problem.path}: {problem.message}.")
        if not found:
            raise InputError(f"{images} holds no images.")
        yield from found
    elif isinstance(images, str | os.PathLike):
        yield os.fspath(images)
    elif isinstance(images, bytes | Image.Image) or getattr(images, "ndim", 1) in (2, 3):
        yield images
    elif isinstance(images, Iterable):
        for image in images:
            yield from _each(image)
    else:
        raise InputError(f"{images!r:.60} is no path, file's bytes, PIL image or array.")
