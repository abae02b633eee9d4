"""Scoring a model on the held-out domain. Nothing in training reads these figures."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from modekit.core.data.dataset import DomainDataset
from modekit.core.evaluation import evaluate_dataset
from modekit.core.images import Pixels
from modekit.core.loading import digest
from modekit.core.model import Model, Probabilities

_ORACLE_SHARE = 0.2


@dataclass(frozen=True)
class TargetScore:
    """DomainBed's protocol reports on 80% of the target, and its oracle selects on the rest.

    `copies` counts the source images among the target's.
    """

    whole: float
    reported: float
    oracle: float
    copies: int


def score_target(
    model: Model, target: DomainDataset, sources: NDArray[np.uint64], seed: int
) -> TargetScore:
    """`sources` are the digests of the source images, and `seed` decides the two parts."""
    counter = _CopyCounter(model, sources)
    evaluation, dataset = evaluate_dataset(counter, target), target.for_testing()
    failed = {failure.path for failure in evaluation.failures}
    wrong = {mistake.path for mistake in evaluation.mistakes}
    correct = [
        path not in wrong
        for row, label in enumerate(dataset.labels)
        if (path := dataset.path(row)) not in failed
        and dataset.classes[label] not in evaluation.unknown_classes
    ]
    shuffled = np.random.default_rng(seed).permutation(correct)
    cut = int(_ORACLE_SHARE * len(correct))
    reported, oracle = shuffled[cut:].mean(), shuffled[: max(1, cut)].mean()
    return TargetScore(evaluation.accuracy, float(reported), float(oracle), counter.copies)


class _CopyCounter:
    def __init__(self, model: Model, digests: NDArray[np.uint64]) -> None:
        self.card, self.copies = model.card, 0
        self._model, self._digests = model, set(digests.tolist())

    def probabilities(self, images: Pixels) -> Probabilities:
        self.copies += sum(digest(image) in self._digests for image in images)
        return self._model.probabilities(images)
