"""The rules for uncertain and unknown images: choosing a threshold, and measuring both."""

import math

import numpy as np

from modekit.core.card import DIGITS, Card
from modekit.core.errors import InputError
from modekit.core.evaluation.results import Accepted, UnknownScores
from modekit.core.predictions import Predictions
from modekit.core.scores import UNLABELLED, auroc, clopper_pearson

_LEVEL = 0.95  # of an interval, whose lower end alone counts here
_CANDIDATES = 50


def threshold_for(accuracy: float, found: Predictions) -> float:
    """The lowest confidence from which the accuracy's interval lies above `accuracy`.

    Reaching it on these very images would not do: on new ones that fails about half the time.
    """
    best = 0.0
    shares = np.linspace(0, 1, _CANDIDATES, endpoint=False)
    for candidate in np.quantile(found.confidence, shares, method="lower").tolist():
        threshold = math.floor(candidate * 10**DIGITS) / 10**DIGITS
        correct = found.correct[found.confidence >= threshold]
        assured = clopper_pearson(int(correct.sum()), len(correct), _LEVEL)[0]
        if assured >= accuracy:
            return threshold
        best = max(best, assured)
    raise InputError(
        f"No threshold assures an accuracy of {accuracy:.1%} on these {len(found)} labelled "
        f"images. The most is {math.floor(best * 1000) / 1000:.1%}. Ask for less, or give more "
        "images with --labelled."
    )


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
