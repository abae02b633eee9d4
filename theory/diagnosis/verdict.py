"""The rule that turns distances and an estimate of accuracy into near, shifted or far."""

from dataclasses import dataclass

from modekit.theory.diagnosis.results import Verdict
from modekit.theory.transport import Distance

_NEAR_DROP, _FAR_DROP = 0.05, 0.20
_NOISE_ALLOWANCE = 2  # standard errors
_FAR_SPREADS, _FAR_FLOORS = 2, 10
_BLANK_DETAIL = 0.05
_LEAST_FLOOR = 0.01  # above the rounding of stored signatures, for a source of equal images


@dataclass(frozen=True)
class Evidence:
    """The target beside its nearest source.

    `drop` is the estimated accuracy there less that on the target, and `noise` its standard
    error. `spread` is the largest excess between two sources. `detail` is the target's contrast
    as a part of that of the plainest source.
    """

    nearest: str
    distance: Distance
    spread: float
    drop: float
    noise: float
    detail: float


def judge(evidence: Evidence) -> tuple[Verdict, str]:
    """The verdict, and its reason in one sentence."""
    name, excess = evidence.nearest, evidence.distance.excess
    floor = max(evidence.distance.floor, _LEAST_FLOOR)
    sure_drop = evidence.drop - _NOISE_ALLOWANCE * evidence.noise
    styles = f"Its styles lie {excess / floor:.1f} floors beyond those of {name}"
    accuracy = f"estimated accuracy is {100 * evidence.drop:.0f} points below that on {name}"
    if evidence.detail < _BLANK_DETAIL:
        return "far", "Its images are nearly blank."
    if evidence.drop > _FAR_DROP and sure_drop > _NEAR_DROP:
        return "far", f"Its {accuracy}."
    if excess > max(_FAR_SPREADS * evidence.spread, _FAR_FLOORS * floor):
        return "far", f"{styles}, well outside what the sources span."
    if excess >= floor:
        return "shifted", f"{styles}" + (f", and its {accuracy}." if sure_drop > 0 else ".")
    if sure_drop > _NEAR_DROP:
        return "shifted", f"Its styles match those of {name}, but its {accuracy}."
    return "near", f"Its styles and its estimated accuracy match {name}, within sampling error."
