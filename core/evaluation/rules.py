"""The rules for uncertain and unknown images: choosing a threshold, and measuring both."""

import math

import numpy as np
from scipy.special import bdtrc

from modekit.core.card import DIGITS, Card
from modekit.core.errors import InputError
from modekit.core.evaluation.results import Accepted, UnknownScores
from modekit.core.predictions import Predictions
from modekit.core.scores import UNLABELLED, auroc, clopper_pearson

_RISK = 0.025  # of assuring an accuracy wrongly, over all the thresholds that are tried
_CANDIDATES = 50


def threshold_for(accuracy: float, found: Predictions) -> float:
    """The lowest confidence from which `accuracy` is assured, with a risk of 2.5% in all.

    Reaching it on these very images would not do: on new ones that fails about half the time.
    """
    shares = np.linspace(0, 1, _CANDIDATES, endpoint=False)
    quantiles = np.quantile(found.confidence, shares, method="lower").tolist()
    thresholds = {math.floor(each * 10**DIGITS) / 10**DIGITS for each in quantiles}
    kept = {each: found.correct[found.confidence >= each] for each in sorted(thresholds)[::-1]}
    counts = {each: (int(correct.sum()), len(correct)) for each, correct in kept.items()}
    if (threshold := _lowest_assuring(accuracy, counts)) is not None:
        return threshold
    lower = (each / 1000 for each in range(math.floor(accuracy * 1000), 0, -1))
    most = next((each for each in lower if _lowest_assuring(each, counts) is not None), 0)
    raise InputError(
        f"No threshold assures an accuracy of {accuracy:.1%} on these {len(found)} labelled "
        f"images. The most is {most:.1%}. Ask for less, or give more images with --labelled."
    )


def _lowest_assuring(accuracy: float, counts: dict[float, tuple[int, int]]) -> float | None:
    """Exact binomial tests of each threshold's hits and images, from the highest threshold down.

    Each has an equal part of the risk, and one that passes hands what it had to the next: the
    fallback procedure for tests in a fixed order. The first ones keep too few images to pass
    even without a mistake, so their parts go on untested.
    """
    lowest, risk, testable = None, 0.0, False
    for threshold, (hits, images) in counts.items():
        risk += _RISK / len(counts)
        if testable := testable or accuracy**images <= risk:
            if bdtrc(hits - 1, images, accuracy) <= risk:
                lowest = threshold
            else:
                risk = 0
    return lowest


def unknown_scores(card: Card, found: Predictions) -> UnknownScores | None:
    """Here and below, an image counts as unlabelled if the model lacks its class."""
    if card.unknown is None or found.novelty is None:
        return None
    lacking = found.labels == UNLABELLED
    unknown, known = found.novelty[lacking], found.novelty[~lacking]
    return UnknownScores(
        images=len(unknown),
        auroc=auroc(unknown, known) if len(unknown) else None,
        detected=float((unknown > card.unknown.threshold).mean()) if len(unknown) else None,
        false_alarms=float((known > card.unknown.threshold).mean()),
    )


def accepted_scores(card: Card, found: Predictions) -> Accepted | None:
    if not card.has_rules:
        return None
    kept = found[~np.array([card.is_uncertain(each) for each in found.confidence.tolist()], bool)]
    if card.unknown and kept.novelty is not None:
        kept = kept[kept.novelty <= card.unknown.threshold]
    hits = int(kept.correct.sum())
    return Accepted(
        images=len(kept),
        share=len(kept) / len(found),
        accuracy=hits / len(kept) if kept else None,
        accuracy_interval=clopper_pearson(hits, len(kept)),
        known_accuracy=kept.accuracy if kept.labelled else None,
    )
