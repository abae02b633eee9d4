"""Whether two models differ on the same images: overall, in a domain or in a class."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri

from modekit.core.scores import Integers, Interval

Verdict = Literal["worse", "unclear", "same", "better"]
Mask = NDArray[np.bool_]

# At a new site, two seeds of one recipe often differ by about this much.
MARGIN, CLASS_MARGIN = 0.03, 0.1

_RISK = 0.05  # of calling any row different wrongly


@dataclass(frozen=True)
class Difference:
    """The model's `accuracy` and the `other`'s on some `images`. In a class, that is the recall.

    `interval` is Tango's for the first less the second, at 95%. `p_value` tests that they differ by
    no more than the `margin`, and allows for all the rows that were tested. Where that stands, the
    verdict is `same` if the interval rules out a larger loss, and else `unclear`.
    """

    images: int
    accuracy: float
    other: float
    interval: Interval
    margin: float
    p_value: float
    verdict: Verdict


def differences(
    right: Mask, other: Mask, units: Integers, rows: Sequence[tuple[Mask, float]]
) -> list[Difference]:
    """For each row's images and margin. Images of one of the `units` are not independent."""
    return [_difference(right[at], other[at], units[at], margin, len(rows)) for at, margin in rows]


def _difference(right: Mask, other: Mask, units: Integers, margin: float, tests: int) -> Difference:
    from scipy.optimize import brentq

    changes = right.astype(int) - other
    # Copies and the images of one group tend to change together, and then count as fewer.
    by_unit = np.bincount(np.unique(units, return_inverse=True)[1], changes)
    inflation = max(1, (by_unit**2).sum() / max(1, np.abs(changes).sum()))
    gained, lost, count = (
        np.array([(changes > 0).sum(), (changes < 0).sum(), len(right)]) / inflation
    )

    def end(limit: float, z: float) -> float:
        if (found := changes.mean()) == limit:
            return limit
        edge = limit * (1 - 1e-9)
        return float(brentq(lambda at: _score(gained, lost, count, at) - z, found, edge))

    z, excess = float(ndtri(0.975)), _score(max(gained, lost), min(gained, lost), count, margin)
    interval, p_value = (end(-1.0, z), end(1.0, -z)), min(1.0, 2 * tests * float(ndtr(-excess)))
    verdict: Verdict = "worse" if lost > gained else "better"
    if p_value > _RISK:
        verdict = "same" if interval[0] >= -margin else "unclear"
    accuracies = float(right.mean()), float(other.mean())
    return Difference(len(right), *accuracies, interval, margin, p_value, verdict)


def _score(gained: float, lost: float, count: float, difference: float) -> float:
    """Tango's statistic for a true `difference` of paired shares. At 0 it is McNemar's."""
    linear = difference * (2 * count - gained + lost) - gained - lost
    root = sqrt(max(0, linear**2 + 8 * count * lost * difference * (1 - difference)))
    losing = (root - linear) / (4 * count)
    variance = count * (2 * losing + difference * (1 - difference))
    return (gained - lost - count * difference) / sqrt(max(variance, 1e-12))
