"""A teacher: a run or an ONNX file, whose answer for each image is computed once and cached."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from modekit.core.card import TeacherRecord
from modekit.core.comparison import columns_for
from modekit.core.data.dataset import DomainDataset
from modekit.core.data.reading import GivenRange, with_range
from modekit.core.errors import InputError
from modekit.core.files import StrPath
from modekit.core.model import Model, Probabilities, as_model, is_onnx
from modekit.train.data.cache import load_shard
from modekit.train.data.vectors import VectorCache, Vectors
from modekit.train.runs.folder import teacher_record
from modekit.train.runs.load import cached_model

_LEAST_PROBABILITY = 1e-30


@dataclass(frozen=True)
class Teacher:
    """`caches` hold its probabilities, or a probe's features, from which `head` computes those."""

    model: Model
    record: TeacherRecord
    cache: Path | None
    caches: Sequence[VectorCache]
    head: Callable[[Vectors], Probabilities] = np.asarray

    def answers(self, dataset: DomainDataset, classes: tuple[str, ...]) -> Probabilities:
        """For each image, its probabilities among `classes`. No label is read.

        The teacher sees the files at its own size, whatever the student's is.
        """
        columns = columns_for(classes, self.model.card, f"teacher {self.record.name}")
        answers = np.empty((len(dataset), len(classes)), np.float32)
        for domain, name in enumerate(dataset.domain_names):
            rows = np.flatnonzero(dataset.domains == domain)
            answers[rows] = self._answer(name, [dataset.path(row) for row in rows])[:, columns]
        answers = answers.clip(min=_LEAST_PROBABILITY)
        return answers / answers.sum(axis=1, keepdims=True)

    def _answer(self, name: str, paths: list[str]) -> Probabilities:
        shard = load_shard(name, paths, self.model.card.frame, self.cache, "none")
        for row, cause in shard.failures.items():
            raise InputError(f"The teacher cannot read {paths[row]}: {cause}.")
        found = [
            cache.lookup(shard.keys["digest"], shard.pixels.__getitem__) for cache in self.caches
        ]
        return self.head(np.hstack(found))


def open_teacher(
    path: StrPath, cache: Path | None, device: torch.device, pixel_range: GivenRange = None
) -> Teacher:
    """A probe shares the cached features of its own run, so it encodes only new images."""
    model = as_model(path, "auto" if is_onnx(path) and device.type != "cpu" else str(device))
    card = (model := with_range(model, pixel_range)).card
    record = teacher_record(path, card)
    if probe := cached_model(model, cache):
        return Teacher(model, record, cache, probe.caches, probe.answers)
    folder = cache and cache / "answers" / record.digest[:24]
    answers = VectorCache(record.name, model.probabilities, card.size, folder)
    return Teacher(model, record, cache, [answers])
