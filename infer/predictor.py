"""An ONNX file, ready to predict."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from modekit.core.card import METADATA_KEY, Card
from modekit.core.errors import InputError, ModekitError
from modekit.core.files import StrPath
from modekit.core.images import Pixels
from modekit.core.loading import Failure, batched, cores, decode, map_ahead
from modekit.core.model import Outputs, Probabilities
from modekit.core.predicting import (
    Images,
    Prediction,
    PredictionList,
    predict_images,
    predict_pixels,
)
from modekit.infer.runner import gpu_runner
from modekit.infer.runtime import Device, open_session

__all__ = ["Prediction", "Predictor"]

_CPU_BATCH, _GPU_BATCH = 8, 64
_MOST_WORKERS = 64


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
        self.path, largest = Path(model), batch_size or _GPU_BATCH
        self._session, self.device = open_session(self.path, device, threads, largest)
        metadata = self._session.get_modelmeta().custom_metadata_map
        if METADATA_KEY not in metadata:
            raise InputError(
                f"{model} has no modekit model card, so its classes and its resize are unknown. "
                "Give a file that 'modekit export' wrote."
            )
        self.card = Card.parse(metadata[METADATA_KEY], model)
        self._shape = (*self.card.size, 3)
        shapes = [end.shape[1:] for end in self._session.get_inputs() + self._session.get_outputs()]
        widths = len(self.card.classes), self.card.unknown and 1, self.card.embedding_size
        self._widths = [width for width in widths if width]
        if shapes != [list(self._shape), *([width] for width in self._widths)]:
            raise InputError(f"The model card of {model} does not fit its graph. Export it again.")
        self.batch_size = batch_size or (_CPU_BATCH if self.device == "cpu" else _GPU_BATCH)
        self.threads = threads or cores()
        self._bound = None
        if self.device != "cpu":
            self._bound = gpu_runner(self._session, self.path, self.device, largest, self.threads)

    def probabilities(self, images: Pixels) -> Probabilities:
        """`[n, classes]` for uint8 RGB images `[n, height, width, 3]` of the card's size."""
        return self.outputs(images).probabilities

    def outputs(self, images: Pixels) -> Outputs:
        """The same, and the novelty and the features where the file has them."""
        if images.dtype != np.uint8 or images.shape[1:] != self._shape:
            raise InputError(
                f"Expected uint8 [n, {', '.join(map(str, self._shape))}], and got {images.dtype} "
                f"{list(images.shape)}. Predictor.predict takes images of any size."
            )
        results = [np.empty((len(images), width), np.float32) for width in self._widths]
        for start in range(0, len(images), self.batch_size):
            part = slice(start, start + self.batch_size)
            for result, values in zip(results, self._run(images[part]), strict=True):
                result[part] = values
        if not all(np.isfinite(result).all() for result in results):
            raise ModekitError(
                f"The {self.card.precision} model returned NaN on {self.device}. "
                "Export it again with --precision fp32."
            )
        features = results[-1] if self.card.embedding_size else None
        return Outputs(results[0], features, results[1][:, 0] if self.card.unknown else None)

    def predict(self, images: Images) -> PredictionList:
        """For a folder, or paths, files' bytes, PIL images and uint8 arrays. A bad one raises."""
        return predict_images(self, images)

    def predict_pixels(self, images: Pixels) -> list[Prediction]:
        """The same for images that are of the card's size already."""
        return predict_pixels(self, images)

    def stream(self, paths: Iterable[StrPath]) -> Iterator[Prediction | Failure]:
        """An outcome for each file, in order. Decoding overlaps with inference."""
        batches = batched((os.fspath(path) for path in paths), self.batch_size)
        for outcomes in map_ahead(self._outcomes, batches, min(cores(), _MOST_WORKERS)):
            yield from outcomes

    def _outcomes(self, paths: list[str]) -> list[Prediction | Failure]:
        batch = decode(paths, self.card.frame)
        found = iter(self.predict_pixels(batch.images))
        return [
            batch.failures.get(position) or replace(next(found), path=path)
            for position, path in enumerate(paths)
        ]

    def _run(self, images: Pixels) -> list[NDArray[np.float32]]:
        return self._bound(images) if self._bound else self._session.run(None, {"image": images})
