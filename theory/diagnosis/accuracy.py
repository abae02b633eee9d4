"""The likely accuracy at a site, with a range that is as wide as the evidence is weak.

The constants were chosen on the sites that benchmarks/estimators.py and benchmarks/new_sites.py
mark as used for design.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from modekit.core.card import Card
from modekit.core.predictions import Predictions
from modekit.core.scores import Floats
from modekit.theory.diagnosis.estimators import Calibration, limited_cot, sharpened, unpack
from modekit.theory.diagnosis.observation import Observation
from modekit.theory.diagnosis.references import Reference
from modekit.theory.diagnosis.results import Referee
from modekit.theory.diagnosis.second_opinion import SecondOpinion

_SHARPENINGS = np.linspace(0, 1, 5)
_USUAL_SHARPENING = 0.25
_EXTRA_DROP = 0.25
_BANDWIDTH = 0.2  # in the logarithms of signatures
_LEAST_MARGIN, _MARGIN_A_DROP, _MARGIN_IF_NOVEL = 0.03, 0.15, 0.05
_LEAST_REFEREE_MARGIN, _MARGIN_A_DOUBT = 0.02, 0.25
_SHARED_MISTAKES = 0.95  # a second opinion makes some of the same ones
_MARGIN_AN_ERROR = 0.65
_OTHER_CLASSES = 0.1  # their share at a site that is mostly one class
_Z = 1.645
_RESAMPLES = 20


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def alone(
    card: Card,
    calibration: Calibration,
    seen: Observation,
    nearest: Reference,
    novel: bool,
    seed: int,
) -> tuple[Estimate, float, float]:
    """The site's estimate, the same for its nearest reference, and their gap's standard error.

    They rest on the model's confidence. `novel` says whether the site differs from every source.
    """
    answers = calibration.applied(seen.predictions.probabilities)
    sharpening = _sharpening_for(card, calibration, seen.signatures)
    value = _estimate(answers, calibration, sharpening)
    margin = _LEAST_MARGIN + _MARGIN_A_DROP * max(0, calibration.accuracy - value)
    margin = _with_sampling(margin + _MARGIN_IF_NOVEL * novel, value, len(answers))
    margin = _with_sampling(margin, calibration.accuracy, len(calibration.labels))
    # The site's classes may be as skewed as the answers. And without restyled images, nothing
    # tells a timid model from a wrong one.
    hopeful = sharpened(answers, calibration, sharpening if card.restyled else 1).max(axis=1).mean()
    high = max(value + margin, float(hopeful) + _LEAST_MARGIN)
    usual = _expected(nearest.probabilities, len(answers), calibration, sharpening, seed)
    return Estimate(value, max(0, value - margin), min(1, high)), *usual


def at_another_site(
    own: Estimate, opinions: Sequence[SecondOpinion], found: Predictions, held_out: float | None
) -> Estimate:
    """Confidence is no guide where the site differs, so second opinions may lower the estimate.

    The range reaches up to what holds if the site mostly has the class that is predicted most, and
    down to what holds if it mostly has the classes that the model misses. `held_out` is its
    accuracy on sources that it had not learned, which the lower end never exceeds.
    """
    centred, hopeful = np.mean([each.beliefs(found) for each in opinions], axis=0).tolist()
    value = min(own.value, _SHARED_MISTAKES * centred)
    below = _with_sampling(_LEAST_MARGIN + _MARGIN_AN_ERROR * (1 - value), value, len(found))
    high = max(
        value + _with_sampling(_MARGIN_IF_NOVEL, value, len(found)),
        hopeful + _LEAST_MARGIN,
        np.bincount(found.predicted).max().item() / len(found) + _OTHER_CLASSES,
    )
    low = min(value - below, 1 if held_out is None else held_out)
    return Estimate(value, max(0, low), min(1, high))


def _sharpening_for(card: Card, calibration: Calibration, signatures: Floats) -> float:
    """The one that best estimates the accuracy on the restyled images that look like the site."""
    if not card.restyled:
        return _USUAL_SHARPENING
    errors, gaps = [], []
    site = np.log(np.median(signatures, axis=0) + 0.01)
    for each in card.restyled.values():
        answers = calibration.applied(unpack(each.answers, len(card.classes)))
        estimates = [limited_cot(answers, calibration, value) for value in _SHARPENINGS]
        errors.append(np.abs(np.subtract(estimates, each.answers.accuracy)))
        gaps.append(np.sqrt(np.mean((np.log(each.signature.array() + 0.01) - site) ** 2)))
    weights = np.exp((min(gaps) - np.array(gaps)) / _BANDWIDTH)
    return float(_SHARPENINGS[(weights @ np.array(errors)).argmin()])


def _expected(
    reference: Floats, count: int, calibration: Calibration, sharpening: float, seed: int
) -> tuple[float, float]:
    """The estimate for `count` answers like the reference's, and a difference's standard error."""
    samples = np.random.default_rng(seed).choice(reference, (_RESAMPLES, count))
    draws = [_estimate(sample, calibration, sharpening) for sample in samples]
    return float(np.mean(draws)), float(np.std(draws, ddof=1) * np.sqrt(1 + count / len(reference)))


def _estimate(answers: Floats, calibration: Calibration, sharpening: float) -> float:
    """A real site costs more than a restyled one at the same confidence."""
    value = limited_cot(answers, calibration, sharpening)
    return max(0, value - _EXTRA_DROP * max(0, calibration.confidence - value))


def with_referee(own: Estimate, referee: Referee, opinion: Floats, found: Predictions) -> Estimate:
    """From how often the referee agrees, and from its probability for the model's answers.

    A referee that is shaken itself disagrees too often, so its doubt gives way to the `own`.
    """
    belief = float(opinion[np.arange(len(found)), found.predicted].mean())
    doubt = 1 - referee.confidence
    judged = (belief + referee.agreement) / 2
    judged += min(1, 2 * doubt) * (own.value - judged)
    margin = _LEAST_REFEREE_MARGIN + _MARGIN_A_DOUBT * doubt
    margin = _with_sampling(margin, judged, len(found))
    if not referee.independent:
        margin = max(margin, (own.high - own.low) / 2)
    ends = judged, max(0, judged - margin), min(1, judged + margin)
    pairs = zip(vars(own).values(), ends, strict=True)
    return Estimate(*((1 - referee.weight) * a + referee.weight * b for a, b in pairs))


def _with_sampling(margin: float, value: float, images: int) -> float:
    share = (value * images + 1) / (images + 2)  # a handful of images is never certain
    return float(np.hypot(margin, _Z * np.sqrt(share * (1 - share) / images)))
