"""The terms of Theorem 2, as measured."""

from dataclasses import dataclass

from modekit.theory.bound.theorem import Constants, Epsilon, Lipschitz
from modekit.theory.transport import SourceDistance

ASSUMPTIONS = (
    "Style is independent of content, and all domains share their content and their class mix.",
    "The search finds each image's hardest style, and the largest slope seen is the true one.",
    "Epsilon holds only for the exact empirical minimiser, a capped loss and fixed weights.",
    "Real data breaks these, so the bound is an estimate and never a certificate.",
)


@dataclass(frozen=True)
class Explored:
    """W from the target to what exploration reaches.

    `distance` is to the styles that the search picks, and `unexplored` to the same images before
    it. Both are between samples of `size`, where the target's floor is `floor`. `min_distance`
    is the minimum over Omega, at `alpha`, whose entries belong to `slots`. `control` is that
    minimum for held-out images of `control_source`: where it lies below `control_floor`, mixing
    shrinks W by itself. For a MODE-X run, `mode_f_distance` and `mode_f_min_distance` are the
    first two distances with the sources' styles alone, as MODE-F explores them.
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
    mode_f_distance: float | None = None
    mode_f_min_distance: float | None = None


@dataclass(frozen=True)
class Terms:
    source: float
    exploration: float
    epsilon: float


@dataclass(frozen=True)
class Risks:
    """Cross-entropies on the sources' validation images.

    `shuffled`, with their styles permuted, would equal `clean` if style were independent of
    content.
    """

    clean: float
    searched: float | None
    at_minimum: float
    shuffled: float


@dataclass(frozen=True)
class RestyledRisk:
    """The cross-entropy on validation `images` that are rendered in the target's styles.

    Under the theorem's first assumption it is the target's risk. `upper` is Student's one-sided
    limit at `confidence`, and is `vacuous` above the loss of a uniform guess.
    """

    risk: float
    upper: float
    confidence: float
    images: int
    vacuous: bool


@dataclass(frozen=True)
class ParentTerms:
    """The terms of an adapted run's parent, for the same target."""

    min_distance: float
    lipschitz: float
    risk: float
    terms: Terms
    bound: float
    restyled_risk: RestyledRisk


@dataclass(frozen=True)
class CurvePoint:
    beta: float
    gamma: float
    risk: float
    terms: Terms
    bound: float


@dataclass(frozen=True)
class Bound:
    """Eq. 52 for a run and a target. `sources` has distances between styles of the kind `style`."""

    style: str
    sources: dict[str, SourceDistance]
    explored: Explored
    lipschitz: float
    lipschitz_estimates: Lipschitz
    beta: float
    gamma: float
    risk: float
    risks: Risks
    terms: Terms
    epsilon_parts: Epsilon
    constants: Constants
    bound: float
    secant_total: float
    uniform_guess_risk: float
    vacuous: bool
    curves: dict[str, list[CurvePoint]]
    assumptions: tuple[str, ...]
    restyled_risk: RestyledRisk

    def as_parent(self) -> ParentTerms:
        own = self.lipschitz, self.risk, self.terms, self.bound, self.restyled_risk
        return ParentTerms(self.explored.min_distance, *own)
