"""Training batches, on the device."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from modekit.core.errors import InputError
from modekit.core.scores import Integers
from modekit.train import distributed
from modekit.train.data.augment import augment, to_float
from modekit.train.data.sampler import Sampler
from modekit.train.data.sources import Sources
from modekit.train.settings import Settings

_SHARE_OF_GPU_MEMORY = 0.25
_UPLOAD_ROWS = 512


@dataclass(frozen=True)
class Batch:
    """Augmented images `[n, 3, height, width]` in [0, 1], in shuffled order.

    `step` and `epoch` count from 0.
    """

    images: Tensor
    labels: Tensor
    domains: Tensor
    step: int = 0
    epoch: int = 0


def batch_size(settings: Settings, domains: int, images: int) -> int:
    """The images drawn for a step, over all sources and all processes."""
    wanted = (
        settings.batch_per_domain * domains if settings.batch_per_domain else settings.batch_size
    )
    size, processes = min(wanted, images), distributed.size()
    if size % processes or size < 2 * processes:
        raise InputError(
            f"{processes} processes cannot share a batch of {size} images in equal parts of two "
            f"or more. Give a --batch-size that is a multiple of {processes}."
        )
    return size


class Batches:
    """This process's part of each batch. A GPU holds all training images where they fit."""

    def __init__(self, sources: Sources, settings: Settings, device: torch.device) -> None:
        self._sources, self._augment, self._device = sources, settings.augment, device
        rows = sources.training
        labels, domains = sources.dataset.labels[rows], sources.dataset.domains[rows]
        size = batch_size(settings, len(sources.dataset.domain_names), len(rows))
        self.size = size // distributed.size()
        self.sampler = Sampler(labels, domains, settings.data.balance, size, settings.seed)
        self.steps_per_epoch = math.ceil(len(rows) / size)
        self._labels, self._domains = self._upload(labels), self._upload(domains)
        self._resident = self._hold_on_device()

    def __getitem__(self, step: int) -> Batch:
        part, parts = distributed.rank(), distributed.size()
        rows = np.split(self.sampler.rows(step), parts)[part]
        index, epoch = self._upload(rows), step // self.steps_per_epoch
        images = augment(self._images(rows), self._augment, part, parts)
        return Batch(images, self._labels[index], self._domains[index], step, epoch)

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
