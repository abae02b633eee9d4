"""Scores from probabilities and labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from modekit.core.console import log

Integers = NDArray[np.int64]
Floats = NDArray[np.floating]
Interval = tuple[float, float]

UNLABELLED = -1  # in place of a label

_FEW_IMAGES = 50
_CALIBRATION_BINS = 15
_THRESHOLDS = (0.0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


@dataclass(frozen=True)
class ClassScore:
    """`precision` is None for a class never predicted, and `recall` for one without images.

    `recall_interval` is Clopper and Pearson's, at 95%. `confused_with` is the class that its images
    are most often taken for, and `confused` is how many of them are.
    """

    images: int
    precision: float | None
    recall: float | None
    recall_interval: Interval | None = None
    confused_with: str | None = None
    confused: int = 0

    @property
    def found(self) -> int:
        return round((self.recall or 0) * self.images)


@dataclass(frozen=True)
class Coverage:
    """The share of images at or above a confidence, and the accuracy on them."""

    min_confidence: float
    kept: float
    accuracy: float | None


def class_scores(
    predicted: Integers, labels: Integers, classes: Sequence[str]
) -> dict[str, ClassScore]:
    """Images that are `UNLABELLED` enter no score."""
    predicted, labels = predicted[labels != UNLABELLED], labels[labels != UNLABELLED]
    answers, scores = np.bincount(predicted, minlength=len(classes)).tolist(), {}
    for label, name in enumerate(classes):
        own = predicted[labels == label]
        wrong = np.bincount(own[own != label], minlength=1)
        hits = len(own) - int(wrong.sum())
        scores[name] = ClassScore(
            images=len(own),
            precision=hits / answers[label] if answers[label] else None,
            recall=hits / len(own) if len(own) else None,
            recall_interval=clopper_pearson(hits, len(own)) if len(own) else None,
            confused_with=classes[int(wrong.argmax())] if wrong.any() else None,
            confused=int(wrong.max()),
        )
    return scores


def mostly_missed(scores: Mapping[str, ClassScore]) -> list[str]:
    """The classes with a recall under a half, the lowest first. One miss names no class."""
    missed = [name for name, s in scores.items() if s.images - s.found > max(1, s.found)]
    return sorted(missed, key=lambda name: scores[name].recall or 0)


def group_accuracies(correct: NDArray[np.bool_], groups: Integers) -> Floats:
    """The accuracy within each group that occurs: a class, or a domain."""
    _, index = np.unique(groups, return_inverse=True)
    return np.asarray(np.bincount(index, correct) / np.bincount(index))


def calibration_error(confidence: Floats, correct: NDArray[np.bool_]) -> float:
    """The expected calibration error, over 15 bins of equal width."""
    bins = np.minimum((confidence * _CALIBRATION_BINS).astype(int), _CALIBRATION_BINS - 1)
    return float(np.abs(np.bincount(bins, confidence - correct)).sum() / len(confidence))


def coverage(confidence: Floats, correct: NDArray[np.bool_]) -> list[Coverage]:
    kept = ((threshold, confidence >= threshold) for threshold in _THRESHOLDS)
    return [
        Coverage(threshold, float(mask.mean()), float(correct[mask].mean()) if mask.any() else None)
        for threshold, mask in kept
    ]


def clopper_pearson(hits: int, trials: int, level: float = 0.95) -> tuple[float, float]:
    """The interval for a share that covers it with at least `level`, however few the trials."""
    from scipy.special import betaincinv

    low = betaincinv(hits, trials - hits + 1, (1 - level) / 2) if hits else 0
    high = betaincinv(hits + 1, trials - hits, (1 + level) / 2) if hits < trials else 1
    return float(low), float(high)


def warn_if_few(images: int, interval: tuple[float, float], score: str) -> None:
    if images < _FEW_IMAGES:
        log.warning(
            "The %s rests on only %d images, so it could be anything from %.0f%% to %.0f%%",
            *(score, images, 100 * interval[0], 100 * interval[1]),
        )


def auroc(positives: Floats, negatives: Floats) -> float:
    """The chance that a positive scores above a negative, with a tie counting half."""
    from sklearn.metrics import roc_auc_score

    found = np.concatenate([positives, negatives])
    return float(roc_auc_score(np.arange(len(found)) < len(positives), found))
