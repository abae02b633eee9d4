"""Training batches, on the device."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from modekit.core.scores import Integers
from modekit.train.data.augment import augment, to_float
from modekit.train.data.sampler import Sampler
from modekit.train.data.sources import Sources
from modekit.train.settings import Settings

_SHARE_OF_GPU_MEMORY = 0.25
_UPLOAD_ROWS = 512


@dataclass(frozen=True)
class Batch:
    """Augmented images `[n, 3, height, width]` in [0, 1], in shuffled order."""

    images: Tensor
    labels: Tensor
    domains: Tensor


class Batches:
    """The sources' training images. A GPU holds them all where they fit."""

    def __init__(self, sources: Sources, settings: Settings, device: torch.device) -> None:
        self._sources, self._augment, self._device = sources, settings.augment, device
        rows = sources.training
        labels, domains = sources.dataset.labels[rows], sources.dataset.domains[rows]
        size = min(settings.batch_size, len(rows))
        self.sampler = Sampler(labels, domains, settings.data.balance, size, settings.seed)
        self.steps_per_epoch = math.ceil(len(rows) / size)
        self._labels, self._domains = self._upload(labels), self._upload(domains)
        self._resident = self._hold_on_device()

    def __getitem__(self, step: int) -> Batch:
        rows = self.sampler.rows(step)
        index = self._upload(rows)
        images = augment(self._images(rows), self._augment)
        return Batch(images, self._labels[index], self._domains[index])

    def sample(self, count: int) -> Tensor:
        """Random training images, not augmented."""
        return self._images(torch.randint(len(self._labels), (count,)).numpy())

    def _images(self, rows: Integers) -> Tensor:
        if self._resident is not None:
            return to_float(self._resident[self._upload(rows)])
        return to_float(self._upload(self._sources.pixels(self._sources.training[rows])))

    def _upload(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        if self._device.type == "cuda":  # from pinned memory, the copy does not make the host wait
            return tensor.pin_memory().to(self._device, non_blocking=True)
        return tensor

    def _hold_on_device(self) -> Tensor | None:
        rows = self._sources.training
        shape = (len(rows), *self._sources.frame.size, 3)
        if self._device.type != "cuda":
            return None
        if math.prod(shape) > _SHARE_OF_GPU_MEMORY * torch.cuda.mem_get_info(self._device)[0]:
            return None
        held = torch.empty(shape, dtype=torch.uint8, device=self._device)
        for start in range(0, len(rows), _UPLOAD_ROWS):
            part = slice(start, start + _UPLOAD_ROWS)
            held[part] = torch.from_numpy(self._sources.pixels(rows[part]))
        return held
