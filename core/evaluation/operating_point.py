"""The probability from which a model names one class: choosing it, and measuring what it does."""

from dataclasses import dataclass
from math import ceil, log

import numpy as np
from scipy.special import bdtr, expit, logit

from modekit.core.card import OperatingPoint
from modekit.core.predictions import Predictions
from modekit.core.scores import Floats, Interval, clopper_pearson

RISK = 0.025  # of assuring a recall wrongly

_USELESS = 0.8  # of the other images flagged
_KERNEL_WIDTH = 0.3  # of the spread within a class, for one image
_TINY, _NEARLY_ONE = 1e-38, 1 - 2.0**-25  # what float32 rounds to 0 and to 1


@dataclass(frozen=True)
class PointScores:
    """How a `rule` does on the `images` of its class, and on the `others`.

    `false_alarms` is the share of the others that it gives that class. A rule is `useless` if that
    is 80% or more, or no less than its recall.
    """

    rule: OperatingPoint
    images: int
    recall: float | None
    recall_interval: Interval
    others: int
    false_alarms: float | None
    false_alarms_interval: Interval
    useless: bool


def point_scores(rule: OperatingPoint, label: int, found: Predictions) -> PointScores:
    """`found` has the rule's answers, and `label` is the number of its class."""
    flagged, own = found.predicted == label, found.labels == label
    hits, alarms = int(flagged[own].sum()), int(flagged[~own].sum())
    images, others = int(own.sum()), int((~own).sum())
    recall, rate = hits / images if images else None, alarms / others if others else None
    return PointScores(
        rule=rule,
        images=images,
        recall=recall,
        recall_interval=clopper_pearson(hits, images),
        others=others,
        false_alarms=rate,
        false_alarms_interval=clopper_pearson(alarms, others),
        useless=rate is not None and rate >= min(_USELESS, 1 if recall is None else recall),
    )


def images_needed(recall: float) -> int:
    """The fewest images of a class that can assure this recall."""
    return ceil(log(RISK) / log(recall))


def assured_recall(images: int) -> float:
    """The highest recall that so many images of a class can assure."""
    return float(RISK ** (1 / images)) if images else 0


def threshold_for_recall(recall: float, own: Floats, others: Floats) -> float:
    """From the class's probability on its `own` images, at least `images_needed`, and on `others`.

    The recall at the k-th lowest of n scores is below r only if fewer than k of them fell in the
    lowest share 1 - r of all scores. That has a binomial chance, whatever their distribution, and
    k is the highest for which it is within `RISK`. The threshold is then lowered halfway to the
    next of the others, which finds more images at no false alarm among these.
    """
    misses = np.flatnonzero(bdtr(np.arange(len(own)), len(own), 1 - recall) <= RISK)[-1]
    highest = np.sort(own)[misses]
    below = others[others < highest]
    if not len(below):
        return float(highest)
    return min(float(highest), _probability(_log_odds(np.array([highest, below.max()])).mean()))


def threshold_for_cost(cost: float, own: Floats, others: Floats) -> float:
    """The least expected cost, where a miss costs `cost` false alarms, at these images' mix.

    At a new site the probabilities are not calibrated, so 1 / (1 + cost) will not do. The lowest
    cost on these very images would hang on the one or two lowest of `own`. So each image counts
    as a logistic kernel around its log-odds, which narrows as the images grow in number.
    """
    parts = _log_odds(own), _log_odds(others)
    every = np.concatenate(parts)
    spread = np.sqrt(sum(part.var() * len(part) for part in parts) / len(every))
    width = max(_KERNEL_WIDTH * spread * min(map(len, parts)) ** -0.2, 1e-3)
    tried = np.linspace(every.min() - 3 * width, every.max() + 3 * width, 1000)
    costs = [
        cost * expit((each - parts[0]) / width).sum() + expit((parts[1] - each) / width).sum()
        for each in tried
    ]
    return _probability(tried[np.argmin(costs)])


def _log_odds(probabilities: Floats) -> Floats:
    return np.asarray(logit(probabilities.astype(float).clip(_TINY, _NEARLY_ONE)))


def _probability(log_odds: float) -> float:
    """As a float32, so that a client in any precision compares alike."""
    return float(np.float32(expit(log_odds)))
