"""Estimates of accuracy without labels. They are heuristics, and no part of the theorem."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from modekit.core.card import Card, Validation
from modekit.core.scores import Floats, Integers
from modekit.theory.transport import plan

_MOST_CELLS = 4_000_000  # of the validation probabilities that calibrate a threshold


@dataclass(frozen=True)
class Calibration:
    """A model's probabilities on labelled source images, and the sources' mix of classes."""

    probabilities: Floats
    labels: Integers
    class_mix: Floats

    @classmethod
    def of(cls, card: Card) -> "Calibration":
        mix = np.zeros(len(card.classes))
        for source in card.sources.values():
            mix[list(source.class_counts)] += list(source.class_counts.values())
        found = [source.validation for source in card.sources.values() if source.validation]
        each = max(10, _MOST_CELLS // (len(found) * len(mix)))
        probabilities = [unpack(validation, len(mix))[:each] for validation in found]
        labels = [validation.labels.array()[:each, 0].astype(np.int64) for validation in found]
        return cls(np.concatenate(probabilities), np.concatenate(labels), mix / mix.sum())

    @cached_property
    def accuracy(self) -> float:
        return float((self.probabilities.argmax(axis=1) == self.labels).mean())

    @cached_property
    def confidence_threshold(self) -> float:
        return float(np.quantile(self.probabilities.max(axis=1), 1 - self.accuracy))

    @cached_property
    def transport_threshold(self) -> float:
        return float(np.quantile(_matched(self.probabilities, self.class_mix), 1 - self.accuracy))


def unpack(validation: Validation, classes: int) -> Floats:
    """The stored probabilities, with the rest spread evenly over the classes that were not kept."""
    top, values = validation.top_classes.array(), validation.top_probabilities.array()
    rest = (1 - values.sum(axis=1, keepdims=True)).clip(min=0) / max(1, classes - top.shape[1])
    probabilities = np.repeat(rest, classes, axis=1)
    np.put_along_axis(probabilities, top.astype(np.int64), values, axis=1)
    return probabilities


def _matched(probabilities: Floats, class_mix: Floats) -> Floats:
    """Each image's probability for the class that it gets when the classes must keep their mix.

    The cost is half the L1 distance to a one-hot label, which is 1 less that probability.
    """
    flows = plan(1 - probabilities.astype(np.float64), class_mix)
    return np.asarray((flows * probabilities).sum(axis=1) * len(probabilities))


def validation_accuracy(probabilities: Floats, calibration: Calibration) -> float:
    """The accuracy on the sources, as if nothing had shifted."""
    return calibration.accuracy


def average_confidence(probabilities: Floats, calibration: Calibration) -> float:
    return float(probabilities.max(axis=1).mean())


def atc(probabilities: Floats, calibration: Calibration) -> float:
    """Garg et al. (ICLR 2022): the share above the confidence that gives the sources' accuracy."""
    return float((probabilities.max(axis=1) >= calibration.confidence_threshold).mean())


def cot(probabilities: Floats, calibration: Calibration) -> float:
    """Lu et al. (NeurIPS 2023): 1 less the cost of transport to the sources' mix of labels."""
    return float(_matched(probabilities, calibration.class_mix).mean())


def cott(probabilities: Floats, calibration: Calibration) -> float:
    """COT with a threshold, fitted as ATC's is."""
    matched = _matched(probabilities, calibration.class_mix)
    return float((matched >= calibration.transport_threshold).mean())


def cot_and_atc(probabilities: Floats, calibration: Calibration) -> float:
    """The mean of an estimate that trusts the mix of classes and one that trusts confidence."""
    return (cot(probabilities, calibration) + atc(probabilities, calibration)) / 2


Estimator = Callable[[Floats, Calibration], float]

ESTIMATORS: dict[str, Estimator] = {
    "validation": validation_accuracy,
    "confidence": average_confidence,
    "atc": atc,
    "cot": cot,
    "cott": cott,
    "cot+atc": cot_and_atc,
}
