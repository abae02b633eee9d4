"""The rule that turns an estimate of accuracy and a distance into near, shifted or far."""

from dataclasses import dataclass

from modekit.theory.diagnosis.results import Verdict

_NEAR_DROP, _LARGE_DROP, _FAR_DROP = 0.05, 0.15, 0.20
_NOISE_ALLOWANCE = 2  # standard errors
_LEAST_IMAGES = 10


@dataclass(frozen=True)
class Evidence:
    """The target beside its nearest source, from which its look or its features may differ.

    `drop` is the accuracy there less the estimate for the target, and `noise` its standard error.
    `least_drop` is the same for the upper end of the range. It is `measured` by labels or by a
    trusted referee. `unread` says what could not be read, if that is much, and `doubts` are further
    reasons against near, as sentences.
    """

    nearest: str
    images: int
    look_differs: bool
    features_differ: bool
    drop: float
    noise: float
    least_drop: float
    measured: bool
    blank: bool
    unread: str | None
    doubts: list[str]


def judge(evidence: Evidence) -> tuple[Verdict, str]:
    """The verdict, and its reason in plain words."""
    verdict, reason = _by_the_images(evidence)
    if evidence.doubts:
        verdict = "far" if verdict == "far" else "shifted"
        reason = " ".join([*evidence.doubts, reason])
    if evidence.unread:
        verdict = "far" if verdict == "far" else "shifted"
        reason = f"{evidence.unread}, so the verdict is incomplete. Of the rest: {reason}"
    return verdict, reason


def _by_the_images(evidence: Evidence) -> tuple[Verdict, str]:
    name, drop = evidence.nearest, evidence.drop
    differs = evidence.look_differs or evidence.features_differ
    looks = f"The images look {'unlike' if differs else 'like'} those of {name}"
    if differs and not evidence.look_differs:
        looks = f"In the model's features, the images are unlike those of {name}"
    lower = f"the accuracy is likely about {100 * drop:.0f} points lower"
    if evidence.blank:
        return "far", "The images are nearly blank."
    if evidence.images < _LEAST_IMAGES:
        return "shifted", f"Fewer than {_LEAST_IMAGES} images are too few for a verdict."
    if drop > _LARGE_DROP or drop - _NOISE_ALLOWANCE * evidence.noise > _NEAR_DROP:
        far = drop > _FAR_DROP and evidence.least_drop > _NEAR_DROP
        return "far" if far else "shifted", f"{looks}, {'and' if differs else 'but'} {lower}."
    if differs and not evidence.measured:
        return "shifted", f"{looks}. Only labels can tell what that costs."
    if drop > _NEAR_DROP:
        unclear = f"The estimate is {100 * drop:.0f} points lower, which may be chance."
        return "shifted" if differs else "near", f"{looks}. {unclear}"
    if differs:
        return "shifted", f"{looks}, but the accuracy is likely as high."
    if evidence.doubts:
        return "near", f"{looks}."
    return "near", f"{looks}, and the accuracy is likely as high."
