"""What training reads: arrays with an entry for each image, looked up by row."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from modekit.core.errors import InputError
from modekit.core.scores import UNLABELLED, Integers
from modekit.train.data.augment import to_float
from modekit.train.hardware.devices import free_memory, upload

_SHARE_OF_GPU_MEMORY = 0.25
_UPLOAD_ROWS = 512
TEACHER = "teacher"  # the name of a teacher's probabilities in `cached`


class RowSource(Protocol):
    """Pixels, features or a teacher's answers, by a data set's rows. Any NumPy array is one."""

    def __getitem__(self, rows: Integers, /) -> NDArray[Any]: ...


@dataclass(frozen=True)
class Examples:
    """Some `rows` of a data set, with a label and a domain for each. A label may be `UNLABELLED`.

    `inputs` gives uint8 pixels, or features. Each of `cached` reaches a batch under its name.
    """

    rows: Integers
    labels: Integers
    domains: Integers
    inputs: RowSource
    cached: Mapping[str, RowSource] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)


def _no_training_images(rows: Tensor) -> "Batch":
    raise InputError("Only the batch of a training step can draw other images.")


@dataclass(frozen=True)
class Batch:
    """What a method learns from in one step. The tensors are on the run's device.

    Attributes:
        images: `[n, 3, height, width]` in [0, 1], augmented and in shuffled order.
        labels: Each image's class, or -1 where it has none. See `labelled`.
        domains: The number of each image's source.
        step: The steps before this one.
        epoch: The epochs before this one.
        rows: Each image's row in the data set, which is the same in every epoch.
        cached: By name, whatever else was computed for these rows beforehand.
        draw: Gives other training images by their rows, augmented too. A GPU waits for it.
        progress: The part of the run's steps that came before this one, from 0 to 1.
    """

    images: Tensor
    labels: Tensor
    domains: Tensor
    step: int = 0
    epoch: int = 0
    rows: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.long))
    cached: Mapping[str, Tensor] = field(default_factory=dict)
    draw: Callable[[Tensor], "Batch"] = _no_training_images
    progress: float = 0

    @property
    def labelled(self) -> Tensor:
        return self.labels != UNLABELLED


class Loader:
    """Puts examples on a device. With `resident`, a GPU keeps each source that fits in it.

    The others are read from the host, and for a GPU one batch ahead.
    """

    def __init__(self, examples: Examples, device: torch.device, resident: bool = False) -> None:
        self.examples, self._device = examples, device
        self._columns = upload(np.stack([examples.rows, examples.labels, examples.domains]), device)
        self._sources = [examples.inputs, *examples.cached.values()]
        self._held = [self._hold(source) if resident else None for source in self._sources]
        self.prefetches = device.type != "cpu" and any(held is None for held in self._held)
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[bytes, Future[list[NDArray[Any]]]] = {}

    def batch(self, positions: Integers, following: Integers | None = None) -> Batch:
        """The examples at these positions, as they are stored. `following` will be wanted next."""
        ahead, self._ahead = self._ahead.get(positions.tobytes()), {}
        arrays = iter(ahead.result() if ahead else self._read(positions))
        if self.prefetches and following is not None and len(following):
            self._ahead = {following.tobytes(): self._reader.submit(self._read, following)}
        index = upload(positions, self._device)
        inputs, *cached = (
            upload(next(arrays), self._device) if held is None else held[index]
            for held in self._held
        )
        rows, labels, domains = self._columns[:, index]
        images = to_float(inputs) if inputs.dtype == torch.uint8 else inputs.float()
        named = dict(zip(self.examples.cached, cached, strict=True))
        return Batch(images, labels, domains, rows=rows, cached=named)

    def in_order(self, size: int, positions: Integers | None = None) -> Iterator[Batch]:
        positions = np.arange(len(self.examples)) if positions is None else positions
        for start in range(0, len(positions), size):
            end = start + size
            yield self.batch(positions[start:end], positions[end : end + size])

    def _read(self, positions: Integers) -> list[NDArray[Any]]:
        wanted, sources = self.examples.rows[positions], zip(self._sources, self._held, strict=True)
        return [source[wanted] for source, held in sources if held is None]

    def _hold(self, source: RowSource) -> Tensor | None:
        rows = self.examples.rows
        first = torch.from_numpy(source[rows[:1]])
        if len(rows) * first.nbytes > _SHARE_OF_GPU_MEMORY * free_memory(self._device):
            return None
        held = first.new_empty(len(rows), *first.shape[1:], device=self._device)
        for start in range(0, len(rows), _UPLOAD_ROWS):
            part = slice(start, start + _UPLOAD_ROWS)
            held[part] = torch.from_numpy(source[rows[part]])
        return held
