"""Training batches: sampled, put on the device, and augmented."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from modekit.core.errors import InputError
from modekit.core.scores import Integers
from modekit.train.config.settings import Settings
from modekit.train.data.augment import augment
from modekit.train.data.examples import Batch, Examples, Loader
from modekit.train.data.sampler import Sampler
from modekit.train.hardware import distributed


def batch_size(settings: Settings, domains: int, images: int) -> int:
    """The images drawn for a step, over all sources and all processes."""
    wanted = (
        settings.batch_per_domain * domains if settings.batch_per_domain else settings.batch_size
    )
    size, processes = min(wanted, images), distributed.world_size()
    if size % processes or size < 2 * processes:
        raise InputError(
            f"{processes} processes cannot share a batch of {size} images in equal parts of two "
            f"or more. Give a --batch-size that is a multiple of {processes}."
        )
    return size


class Batches:
    """This process's part of each step's batch."""

    def __init__(self, examples: Examples, settings: Settings, device: torch.device) -> None:
        self._loader, self._augment = Loader(examples, device, resident=True), settings.augment
        labels, domains = examples.labels, examples.domains
        size = batch_size(settings, len(np.unique(domains)), len(examples))
        self.size = size // distributed.world_size()
        self.sampler = Sampler(labels, domains, settings.data.balance, size, settings.seed)
        self.classes = int(labels.max()) + 1
        self.steps_per_epoch = math.ceil(len(examples) / size)
        self._position_of_row = np.full(examples.rows.max() + 1, len(examples))
        self._position_of_row[examples.rows] = np.arange(len(examples))

    def __getitem__(self, step: int) -> Batch:
        part, parts = distributed.rank(), distributed.world_size()
        own = self._positions(step)
        batch = self._loader.batch(
            own, self._positions(step + 1) if self._loader.prefetches else None
        )
        if batch.images.ndim == 4:  # features cannot be cropped or tinted
            batch = replace(batch, images=augment(batch.images, self._augment, part, parts))
        return replace(batch, step=step, epoch=step // self.steps_per_epoch, draw=self._draw)

    def _draw(self, rows: Tensor) -> Batch:
        batch = self._loader.batch(self._position_of_row[rows.cpu().numpy()])
        return replace(batch, images=augment(batch.images, self._augment))

    def _positions(self, step: int) -> Integers:
        return np.split(self.sampler.rows(step), distributed.world_size())[distributed.rank()]

    def sample(self, count: int) -> Tensor:
        """Random training images, not augmented."""
        positions = torch.randint(len(self._loader.examples), (count,))
        return self._loader.batch(positions.numpy()).images

    def in_order(self) -> Iterator[Batch]:
        """All training images, not augmented. Every process sees all of them."""
        return self._loader.in_order(self.size)
