"""An ONNX file, ready to predict."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from modekit.core.card import METADATA_KEY, Card
from modekit.core.errors import InputError, ModekitError
from modekit.core.files import StrPath
from modekit.core.images import ImageSource, Pixels, load_image
from modekit.core.loading import Failure, batched, cores, decode, map_ahead
from modekit.core.model import Probabilities
from modekit.infer.runner import BoundRunner
from modekit.infer.runtime import Device, open_session

_CPU_BATCH, _GPU_BATCH = 8, 64
_MOST_WORKERS = 64


@dataclass(frozen=True)
class Prediction:
    """`probabilities` follows the card's classes. `path` is None for an image in memory."""

    path: str | None
    label: str
    confidence: float
    probabilities: Probabilities


class Predictor:
    """A model that `modekit export` wrote. One instance may serve many threads.

    Args:
        model: The ONNX file.
        device: `auto` takes CUDA where it works. `cuda` and `tensorrt` never fall back.
        batch_size: By default 8 on a CPU, and 64 on a GPU.
        threads: The cores for one batch on a CPU: all by default, for the least latency. With 1,
            `stream` runs a batch on every core at once, for the most throughput.

    Raises:
        InputError: The file is not one of modekit's, or the device cannot be used.
    """

    def __init__(
        self,
        model: StrPath,
        *,
        device: Device = "auto",
        batch_size: int | None = None,
        threads: int | None = None,
    ) -> None:
        for name, value in (("batch_size", batch_size), ("threads", threads)):
            if value is not None and value < 1:
                raise InputError(f"{name} must be 1 or more, not {value}.")
        self.path = Path(model)
        self._session, self.device = open_session(self.path, device, threads)
        metadata = self._session.get_modelmeta().custom_metadata_map
        if METADATA_KEY not in metadata:
            raise InputError(
                f"{model} has no modekit model card, so its classes and its resize are unknown. "
                "Give a file that 'modekit export' wrote."
            )
        self.card = Card.parse(metadata[METADATA_KEY], model)
        self._shape = (*self.card.size, 3)
        shapes = [end.shape[1:] for end in self._session.get_inputs() + self._session.get_outputs()]
        if shapes != [list(self._shape), [len(self.card.classes)]]:
            raise InputError(f"The model card of {model} does not fit its graph. Export it again.")
        self._batch_size = batch_size or (_CPU_BATCH if self.device == "cpu" else _GPU_BATCH)
        self._bound = None
        if self.device != "cpu":
            self._bound = BoundRunner(self._session, (self._batch_size, *self._shape), "cuda")

    def probabilities(self, images: Pixels) -> Probabilities:
        """`[n, classes]` for uint8 RGB images `[n, height, width, 3]` of the card's size."""
        if images.dtype != np.uint8 or images.shape[1:] != self._shape:
            raise InputError(
                f"Expected uint8 [n, {', '.join(map(str, self._shape))}], and got {images.dtype} "
                f"{list(images.shape)}. Predictor.predict takes images of any size."
            )
        result = np.empty((len(images), len(self.card.classes)), np.float32)
        for start in range(0, len(images), self._batch_size):
            part = slice(start, start + self._batch_size)
            result[part] = self._run(images[part])
        if not np.isfinite(result).all():
            raise ModekitError(
                f"The {self.card.precision} model returned NaN on {self.device}. "
                "Export it again with --precision fp32."
            )
        return result

    def predict(self, images: ImageSource | Iterable[ImageSource]) -> list[Prediction]:
        """A prediction for each path, PIL image or uint8 array. An unreadable one raises."""
        single = isinstance(images, str | bytes | os.PathLike | Image.Image) or (
            isinstance(images, np.ndarray) and images.ndim < 4
        )
        sources: Iterable[ImageSource] = [images] if single else images  # type: ignore[list-item,assignment]
        predictions = []
        for batch in batched(sources, self._batch_size):
            pixels = np.stack([load_image(source, self.card.frame) for source in batch])
            for source, row in zip(batch, self.probabilities(pixels), strict=True):
                path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
                predictions.append(self._prediction(path, row))
        return predictions

    def stream(self, paths: Iterable[StrPath]) -> Iterator[Prediction | Failure]:
        """An outcome for each file, in order. Decoding overlaps with inference."""
        batches = batched((os.fspath(path) for path in paths), self._batch_size)
        for outcomes in map_ahead(self._outcomes, batches, min(cores(), _MOST_WORKERS)):
            yield from outcomes

    def _outcomes(self, paths: list[str]) -> list[Prediction | Failure]:
        batch = decode(paths, self.card.frame)
        rows = iter(self.probabilities(batch.images))
        return [
            batch.failures.get(position) or self._prediction(path, next(rows))
            for position, path in enumerate(paths)
        ]

    def _run(self, images: Pixels) -> Probabilities:
        if self._bound:
            return self._bound(images)[0]
        return np.asarray(self._session.run(None, {"image": images})[0])

    def _prediction(self, path: str | None, row: Probabilities) -> Prediction:
        best = int(row.argmax())
        return Prediction(path, self.card.classes[best], float(row[best]), row)
