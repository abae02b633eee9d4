"""A teacher: a run or an ONNX file, whose answer for each image is computed once and cached."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from modekit.core.card import Card, TeacherRecord
from modekit.core.data.dataset import DomainDataset, name_key
from modekit.core.errors import InputError, listing
from modekit.core.files import StrPath
from modekit.core.model import Model, Probabilities
from modekit.train.data.cache import load_shard
from modekit.train.data.vectors import VectorCache, Vectors
from modekit.train.methods.registry import is_probe
from modekit.train.probe.features import CachedModel, feature_caches
from modekit.train.runs.folder import model_digest
from modekit.train.runs.load import TrainedModel, load_run

_LEAST_PROBABILITY = 1e-30


@dataclass(frozen=True)
class Teacher:
    """`caches` hold its probabilities, or a probe's features, from which `head` computes those."""

    card: Card
    record: TeacherRecord
    cache: Path | None
    caches: Sequence[VectorCache]
    head: Callable[[Vectors], Probabilities] = np.asarray

    def answers(self, dataset: DomainDataset, classes: Sequence[str]) -> Probabilities:
        """For each image, its probabilities among `classes`. No label is read.

        The teacher sees the files at its own size, whatever the student's is.
        """
        columns = self._columns(classes)
        answers = np.empty((len(dataset), len(classes)), np.float32)
        for domain, name in enumerate(dataset.domain_names):
            rows = np.flatnonzero(dataset.domains == domain)
            answers[rows] = self._answer(name, [dataset.path(row) for row in rows])[:, columns]
        answers = answers.clip(min=_LEAST_PROBABILITY)
        return answers / answers.sum(axis=1, keepdims=True)

    def _answer(self, name: str, paths: list[str]) -> Probabilities:
        shard = load_shard(name, paths, self.card.frame, self.cache, keep_pixels=False)
        for row, cause in shard.failures.items():
            raise InputError(f"The teacher cannot read {paths[row]}: {cause}.")
        found = [cache.lookup(shard.digests, shard.pixels.__getitem__) for cache in self.caches]
        return self.head(np.hstack(found))

    def _columns(self, classes: Sequence[str]) -> list[int]:
        known = {name_key(name): column for column, name in enumerate(self.card.classes)}
        if lacking := [name for name in classes if name_key(name) not in known]:
            raise InputError(
                f"The teacher {self.record.name} lacks the classes {listing(lacking)}. It has: "
                f"{listing(self.card.classes)}. Train one on this data, with --method probe."
            )
        return [known[name_key(name)] for name in classes]


def cached_model(probe: TrainedModel, cache: Path | None) -> CachedModel:
    """A probe that encodes only the images whose features are not cached."""
    card, classifier = probe.card, probe.method.classifier
    caches = feature_caches(classifier, card.backbone, card.size, cache)
    return CachedModel(card, caches, classifier.head)


def open_teacher(path: StrPath, cache: Path | None, device: torch.device) -> Teacher:
    """A probe shares the cached features of its own run, so it encodes only new images."""
    digest, name = model_digest(path), Path(path).resolve().name
    model = _open_file(path, device) if Path(path).is_file() else load_run(path, device=str(device))
    card = model.card
    record = TeacherRecord(
        name=name,
        digest=digest,
        identity=card.identity,
        method=card.method,
        backbone=card.backbone,
        sources=tuple(card.sources),
        adapted_to=card.adapted_to,
    )
    if isinstance(model, TrainedModel) and is_probe(model.settings):
        probe = cached_model(model, cache)
        return Teacher(card, record, cache, probe.caches, probe.answers)
    file = cache and cache / "answers" / f"{digest[:24]}.sqlite"
    return Teacher(card, record, cache, [VectorCache(name, model.probabilities, card.size, file)])


def _open_file(path: StrPath, device: torch.device) -> Model:
    from modekit.infer.predictor import Predictor

    return Predictor(path, device="cpu" if device.type == "cpu" else "auto")
