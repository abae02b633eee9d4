"""What `diagnose` and `bound` return: a site's assessment and Theorem 2's terms, in one record."""

from dataclasses import dataclass

from modekit.theory.bound.results import (
    Bound,
    CurvePoint,
    Explored,
    ParentTerms,
    RestyledRisk,
    Risks,
    Terms,
)
from modekit.theory.bound.theorem import Constants, Epsilon, Lipschitz
from modekit.theory.diagnosis.results import Assessment
from modekit.theory.transport import SourceDistance


@dataclass(frozen=True, repr=False)
class Diagnosis(Assessment):
    """How far a site is. The fields from `explored` on need a run, and are None without one.

    `sources` holds distances between styles of the kind `style`: the run's own, or signatures.
    `signatures` always holds the latter, against the baseline if there is one.
    """

    style: str
    sources: dict[str, SourceDistance]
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
    restyled_risk: RestyledRisk | None = None
    parent: ParentTerms | None = None

    @classmethod
    def of(cls, assessment: Assessment, bound: Bound | None = None) -> "Diagnosis":
        if bound is None:
            return cls(**vars(assessment), style="signature", sources=assessment.signatures)
        return cls(**vars(assessment), **vars(bound))
