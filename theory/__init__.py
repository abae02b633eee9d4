"""Style statistics in, the terms of Theorem 2 and a verdict out.

Nothing here imports torch. For a run's terms, see `modekit.theory.from_run.bound`.
"""

from modekit.theory.diagnosis import diagnose
from modekit.theory.mixture import Mixture, nearest_mixture
from modekit.theory.report import write_report
from modekit.theory.results import Diagnosis
from modekit.theory.theorem import (
    Constants,
    Epsilon,
    Lipschitz,
    RiskBound,
    epsilon,
    lipschitz,
    risk_bound,
)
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
