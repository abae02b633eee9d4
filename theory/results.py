"""What `modekit bound` returns."""

from dataclasses import dataclass, field
from typing import Literal

from modekit.core.loading import Failure
from modekit.core.scores import Floats
from modekit.theory.theorem import Constants, Epsilon, Lipschitz
from modekit.theory.transport import Distance

Verdict = Literal["near", "shifted", "far"]

ASSUMPTIONS = (
    "Style is independent of content, and all domains share their content and their class mix.",
    "The search finds each image's hardest style, and the largest slope seen is the true one.",
    "Epsilon holds only for the exact empirical minimiser, a capped loss and fixed weights.",
    "Real data breaks these, so the bound is an estimate and never a certificate.",
)


@dataclass(frozen=True)
class SourceDistance(Distance):
    """`weight` is the source's lambda."""

    weight: float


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
class Explored:
    """W from the target to what exploration reaches.

    `distance` is to the styles that the search picks, and `unexplored` to the same images before
    it. Both are between samples of `size`, where the target's floor is `floor`. `min_distance`
    is the minimum over Omega, at `alpha`, whose entries belong to `slots`. `control` is that
    minimum for held-out images of `control_source`: where it lies below `control_floor`, mixing
    shrinks W by itself.
    """

    distance: float | None
    unexplored: float | None
    floor: float | None
    size: int | None
    min_distance: float
    alpha: tuple[float, ...]
    slots: tuple[str, ...]
    control: float
    control_floor: float
    control_source: str


@dataclass(frozen=True)
class Terms:
    source: float
    exploration: float
    epsilon: float


@dataclass(frozen=True)
class Risks:
    """Cross-entropies on the sources' validation images.

    `shuffled`, with their styles dealt anew, would equal `clean` if style were independent of
    content.
    """

    clean: float
    searched: float | None
    at_minimum: float
    shuffled: float


@dataclass(frozen=True)
class CurvePoint:
    beta: float
    gamma: float
    risk: float
    terms: Terms
    bound: float


@dataclass(frozen=True)
class Diagnosis:
    """How far a site is. The fields from `explored` on need a run, and are None without one.

    `sources` holds distances between styles of the kind `style`: the run's own, or signatures.
    `signatures` always holds the latter, against the baseline if there is one.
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
    style: str
    sources: dict[str, SourceDistance]
    signatures: dict[str, SourceDistance]
    outliers: list[Outlier]
    notes: list[str]
    failures: list[Failure]
    clouds: dict[tuple[str, str], Floats] = field(repr=False, compare=False)

    explored: Explored | None = None
    lipschitz: float | None = None
    lipschitz_estimates: Lipschitz | None = None
    beta: float | None = None
    gamma: float | None = None
    risk: float | None = None
    risks: Risks | None = None
    terms: Terms | None = None
    epsilon_parts: Epsilon | None = None
    constants: Constants | None = None
    bound: float | None = None
    secant_total: float | None = None
    uniform_guess_risk: float | None = None
    vacuous: bool | None = None
    curves: dict[str, list[CurvePoint]] | None = None
    assumptions: tuple[str, ...] | None = None
