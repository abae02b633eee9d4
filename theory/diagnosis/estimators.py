"""Estimates of accuracy without labels. They are heuristics, and no part of the theorem."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import bdtrc, softmax

from modekit.core.card import Card, Validation
from modekit.core.linear import calibrate
from modekit.core.scores import Floats, Integers
from modekit.theory.transport import plan

_MOST_CELLS = 4_000_000  # of the validation probabilities that are kept
_LEAST_PROBABILITY = 1e-30


@dataclass(frozen=True)
class Calibration:
    """The sources: a model's probabilities on labelled images, and their mix of classes.

    The `probabilities` are calibrated on those images, by a factor of `sharpness` on the logits.
    """

    probabilities: Floats
    labels: Integers
    class_mix: Floats
    sharpness: float = 1

    @classmethod
    def of(cls, card: Card) -> "Calibration":
        sources, mix = card.sources.values(), np.zeros(len(card.classes))
        for source in sources:
            mix[list(source.class_counts)] += list(source.class_counts.values())
        found = [source.validation for source in sources if source.validation]
        rows = max(10, _MOST_CELLS // (len(found) * len(mix)))
        logits = logarithms(np.concatenate([unpack(part, len(mix))[:rows] for part in found]))
        labels = np.concatenate([part.labels.array()[:rows, 0] for part in found])
        # A probe's temperature is for held-out sources, so it is underconfident on these.
        factor = 1 / calibrate([logits], [labels])[0] if card.method == "probe" or card.site else 1
        return cls(softmax(factor * logits, axis=1), labels, mix / mix.sum(), factor)

    def applied(self, probabilities: Floats) -> Floats:
        return softmax(self.sharpness * logarithms(probabilities), axis=1)

    @cached_property
    def accuracy(self) -> float:
        return float((self.probabilities.argmax(axis=1) == self.labels).mean())

    @cached_property
    def confidence(self) -> float:
        return float(self.probabilities.max(axis=1).mean())

    @cached_property
    def margin(self) -> float:
        return _clear_margin(self.probabilities)


def unpack(validation: Validation, classes: int) -> Floats:
    """The stored probabilities, with the rest spread evenly over the classes that were not kept."""
    top, values = validation.top_classes.array(), validation.top_probabilities.array()
    rest = (1 - values.sum(axis=1, keepdims=True)).clip(min=0) / max(1, classes - top.shape[1])
    probabilities = np.repeat(rest, classes, axis=1)
    np.put_along_axis(probabilities, top.astype(np.int64), values, axis=1)
    return probabilities


def cot(probabilities: Floats, class_mix: Floats) -> float:
    """Lu et al. (NeurIPS 2023): the mean probability of the classes, if those must keep their mix.

    The cost of transport is half the L1 distance to a one-hot label: 1 less that probability.
    """
    return float((plan(1 - probabilities.astype(np.float64), class_mix) * probabilities).sum())


def limited_cot(probabilities: Floats, calibration: Calibration, sharpening: float) -> float:
    """The mean confidence, less what COT takes off it, but at most as much as it has fallen.

    COT reads any change in the predicted mix of classes as errors. At the usual confidence, it is
    likelier that the mix has really changed.
    """
    fall = max(0, calibration.confidence - float(probabilities.max(axis=1).mean()))
    sharp, mix = sharpened(probabilities, calibration, sharpening), calibration.class_mix
    confidence = float(sharp.max(axis=1).mean())
    by_chance = moved_by_chance(mix, len(sharp)) / 2
    return confidence - float(np.clip(confidence - cot(sharp, mix) - by_chance, 0, fall))


def moved_by_chance(class_mix: Floats, images: int) -> float:
    """The expected total variation between a mix of classes and a sample of it.

    A binomial count is off by 2 k (1 - p) P(k) on average, where k is the first above its mean.
    """
    above = np.minimum(np.floor(images * class_mix) + 1, images)
    chance = bdtrc(above - 1, images, class_mix) - bdtrc(above, images, class_mix)
    return float((above * (1 - class_mix) * chance).sum() / images)


def sharpened(probabilities: Floats, calibration: Calibration, sharpening: float) -> Floats:
    """Faint images shrink all logits, whether or not the answers stay right.

    A `sharpening` of 1 scales them back to the sources' margins, and 0 leaves them as they are.
    """
    scale = max(1, calibration.margin / _clear_margin(probabilities)) ** sharpening
    return softmax(scale * logarithms(probabilities), axis=1)


def logarithms(probabilities: Floats) -> Floats:
    return np.log(probabilities.astype(np.float64).clip(min=_LEAST_PROBABILITY))


def _clear_margin(probabilities: Floats) -> float:
    """The upper quartile of the gap between the two largest logits."""
    second, first = np.partition(logarithms(probabilities), -2, axis=1)[:, -2:].T
    return max(1e-6, float(np.quantile(first - second, 0.75)))
