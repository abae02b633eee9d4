"""Scores from probabilities and labels."""

from dataclasses import dataclass
from math import isnan

import numpy as np
from numpy.typing import NDArray

from modekit.core.console import log

Integers = NDArray[np.int64]
Floats = NDArray[np.floating]

UNLABELLED = -1  # in place of a label

_FEW_IMAGES = 50
_CALIBRATION_BINS = 15
_THRESHOLDS = (0.0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


@dataclass(frozen=True)
class ClassScore:
    """`precision` is None for a class never predicted, and `recall` for one without images."""

    images: int
    precision: float | None
    recall: float | None


@dataclass(frozen=True)
class Coverage:
    """The share of images at or above a confidence, and the accuracy on them."""

    min_confidence: float
    kept: float
    accuracy: float | None


def class_scores(predicted: Integers, labels: Integers, classes: int) -> list[ClassScore]:
    from sklearn.metrics import precision_recall_fscore_support

    *shares, _, images = precision_recall_fscore_support(
        labels, predicted, labels=np.arange(classes), zero_division=np.nan
    )
    precisions, recalls = ([None if isnan(x) else x for x in own.tolist()] for own in shares)
    return list(map(ClassScore, map(int, images), precisions, recalls))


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
    from scipy.stats import binomtest

    low, high = binomtest(hits, trials).proportion_ci(level) if trials else (0, 1)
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
