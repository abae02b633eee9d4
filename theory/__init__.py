"""Style statistics in, the terms of Theorem 2 and a verdict out.

Nothing here imports torch. For a run's terms, see `modekit.theory.from_run.bound`.
"""

from modekit.theory.bound.mixture import Mixture, nearest_mixture
from modekit.theory.bound.theorem import (
    Constants,
    Epsilon,
    Lipschitz,
    RiskBound,
    epsilon,
    lipschitz,
    risk_bound,
)
from modekit.theory.from_card import diagnose
from modekit.theory.report.page import write_report
from modekit.theory.results import Diagnosis
from modekit.theory.transport import Distance, distance, wasserstein

__all__ = [
    "Constants",
    "Diagnosis",
    "Distance",
    "Epsilon",
    "Lipschitz",
    "Mixture",
    "RiskBound",
    "diagnose",
    "distance",
    "epsilon",
    "lipschitz",
    "nearest_mixture",
    "risk_bound",
    "wasserstein",
    "write_report",
]
