"""What is found out about a site."""

from dataclasses import dataclass, field
from typing import Literal

from modekit.core.loading import Failure
from modekit.core.scores import Floats
from modekit.theory.transport import SourceDistance

Verdict = Literal["near", "shifted", "far"]


@dataclass(frozen=True)
class Check:
    """What the target's labels show. They enter no estimate. `risk` is the cross-entropy."""

    images: int
    accuracy: float
    interval: tuple[float, float]
    risk: float


@dataclass(frozen=True)
class Outlier:
    """An image, and the distance from its signature to the nearest one of any source."""

    path: str
    distance: float
    label: str
    confidence: float


@dataclass(frozen=True)
class Assessment:
    """How far a site is, and the likely accuracy there.

    `signatures` has the distances to the sources, or to the baseline if there is one.
    """

    target: str
    images: int
    sampled: int
    verdict: Verdict
    reason: str
    nearest: str
    estimated_accuracy: float
    accuracy_range: tuple[float, float]
    reference_accuracy: float
    check: Check | None
    signatures: dict[str, SourceDistance]
    outliers: list[Outlier]
    notes: list[str]
    failures: list[Failure]
    clouds: dict[tuple[str, str], Floats] = field(repr=False, compare=False)
