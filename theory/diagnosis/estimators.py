"""Estimates of accuracy without labels. They are heuristics, and no part of the theorem."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from modekit.core.card import Card, Validation
from modekit.core.scores import Floats, Integers
from modekit.theory.transport import costs, plan

_MOST_CELLS = 4_000_000  # of the validation probabilities that calibrate a threshold
_MOST_SIGNATURES = 2000
_USUALLY_NOVEL = 0.1
_TELLING_NOVELTY, _TELLING_DOUBT = 0.2, 0.05


@dataclass(frozen=True)
class Sample:
    """For each unlabelled image: its probabilities, and whether its style is new to the model."""

    probabilities: Floats
    novel: NDArray[np.bool_]

    def resampled(self, count: int, generator: np.random.Generator) -> "Sample":
        rows = generator.integers(len(self.novel), size=count)
        return Sample(self.probabilities[rows], self.novel[rows])


@dataclass(frozen=True)
class Calibration:
    """The sources: a model's probabilities on labelled images, their class mix, their styles."""

    probabilities: Floats
    labels: Integers
    class_mix: Floats
    signatures: Floats

    @classmethod
    def of(cls, card: Card) -> "Calibration":
        sources, mix = card.sources.values(), np.zeros(len(card.classes))
        for source in sources:
            mix[list(source.class_counts)] += list(source.class_counts.values())
        found = [source.validation for source in sources if source.validation]
        rows = max(10, _MOST_CELLS // (len(found) * len(mix)))
        styles = max(1, _MOST_SIGNATURES // len(sources))
        return cls(
            probabilities=np.concatenate([unpack(part, len(mix))[:rows] for part in found]),
            labels=np.concatenate([part.labels.array()[:rows, 0] for part in found]),
            class_mix=mix / mix.sum(),
            signatures=np.concatenate([source.signatures.array()[:styles] for source in sources]),
        )

    def sample(self, probabilities: Floats, signatures: Floats) -> Sample:
        return Sample(probabilities, costs(signatures, self.signatures).min(axis=1) > self._reach)

    @cached_property
    def accuracy(self) -> float:
        return float((self.probabilities.argmax(axis=1) == self.labels).mean())

    @cached_property
    def confidence_threshold(self) -> float:
        return float(np.quantile(self.probabilities.max(axis=1), 1 - self.accuracy))

    @cached_property
    def transport_threshold(self) -> float:
        return float(np.quantile(_matched(self.probabilities, self.class_mix), 1 - self.accuracy))

    @cached_property
    def _reach(self) -> float:
        """How near to another signature nine in ten of the sources' own lie."""
        gaps = costs(self.signatures, self.signatures)
        np.fill_diagonal(gaps, np.inf)
        return float(np.quantile(gaps.min(axis=1), 1 - _USUALLY_NOVEL))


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


def validation_accuracy(sample: Sample, calibration: Calibration) -> float:
    """The accuracy on the sources, as if nothing had shifted."""
    return calibration.accuracy


def average_confidence(sample: Sample, calibration: Calibration) -> float:
    return float(sample.probabilities.max(axis=1).mean())


def atc(sample: Sample, calibration: Calibration) -> float:
    """Garg et al. (ICLR 2022): the share above the confidence that gives the sources' accuracy."""
    return float((sample.probabilities.max(axis=1) >= calibration.confidence_threshold).mean())


def cot(sample: Sample, calibration: Calibration) -> float:
    """Lu et al. (NeurIPS 2023): 1 less the cost of transport to the sources' mix of labels."""
    return float(_matched(sample.probabilities, calibration.class_mix).mean())


def cott(sample: Sample, calibration: Calibration) -> float:
    """COT with a threshold, fitted as ATC's is."""
    matched = _matched(sample.probabilities, calibration.class_mix)
    return float((matched >= calibration.transport_threshold).mean())


def gated_cot(sample: Sample, calibration: Calibration) -> float:
    """COT where there are signs of a shift, and average confidence where there are none.

    COT reads any change in the predicted mix of classes as errors. On familiar styles, and at the
    usual confidence, it is likelier that the mix has really changed.
    """
    confidence = average_confidence(sample, calibration)
    doubt = (calibration.probabilities.max(axis=1).mean() - confidence) / _TELLING_DOUBT
    novelty = (sample.novel.mean() - _USUALLY_NOVEL) / _TELLING_NOVELTY
    shift = float(np.clip(max(doubt, novelty), 0, 1))
    return (1 - shift) * confidence + shift * cot(sample, calibration)


ESTIMATORS: dict[str, Callable[[Sample, Calibration], float]] = {
    "validation": validation_accuracy,
    "confidence": average_confidence,
    "atc": atc,
    "cot": cot,
    "cott": cott,
    "gated-cot": gated_cot,
}
