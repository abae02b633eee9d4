"""What a loaded run and an ONNX file have in common."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from modekit.core.card import Card
from modekit.core.files import StrPath
from modekit.core.images import Pixels
from modekit.core.scores import Integers

Probabilities = NDArray[np.float32]
Features = NDArray[np.float32]


class Model(Protocol):
    @property
    def card(self) -> Card: ...

    def probabilities(self, images: Pixels) -> Probabilities:
        """`[n, classes]` for uint8 RGB images `[n, height, width, 3]` of the card's size."""
        ...


@dataclass(frozen=True)
class Outputs:
    """A row for each image.

    A run has `features`. A file gets them by `export --embeddings`, and `novelty` by `--unknown`.
    """

    probabilities: Probabilities
    features: Features | None = None
    novelty: NDArray[np.float32] | None = None


@dataclass(frozen=True)
class TrainingSample:
    """Some of the images that a run was trained on. The `features` have unit length."""

    paths: list[str]
    labels: Integers
    features: Features


@runtime_checkable
class Inspectable(Protocol):
    """A model that gives its features, and knows its training images."""

    def outputs(self, images: Pixels) -> Outputs: ...

    def training_sample(self, count: int) -> TrainingSample | None:
        """None if the images are gone."""
        ...


def is_onnx(path: StrPath | None) -> bool:
    return path is not None and (Path(path).is_file() or Path(path).suffix.lower() == ".onnx")


def as_model(model: Model | StrPath | None, device: str = "auto") -> Model:
    """Open a run, by default the last one, or an ONNX file, which needs no torch."""
    if model is not None and not isinstance(model, str | os.PathLike):
        return model
    from modekit import api

    return (model if isinstance(model, api.Model) else api.load(model, device=device)).loaded


def outputs_of(model: Model, images: Pixels) -> Outputs:
    """All that a model gives, which for a user's own may be the probabilities alone."""
    outputs = getattr(model, "outputs", None)
    return outputs(images) if outputs else Outputs(model.probabilities(images))


def unit_rows(features: Features) -> Features:
    return features / np.linalg.norm(features, axis=1, keepdims=True).clip(min=1e-12)
