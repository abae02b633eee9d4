"""Whether adapting did harm, as far as the sources and the site's held-out images can tell."""

from dataclasses import dataclass, field, replace
from math import sqrt

import numpy as np
from numpy.typing import NDArray

from modekit.core.model import Model
from modekit.core.predictions import Predictions, predict_rows
from modekit.core.scores import ClassScore
from modekit.train.adaptation.job import Job

_MOST_SOURCE_LOSS = 0.03


@dataclass(frozen=True)
class AdaptScores:
    """A model's scores. Each is None where there was nothing to measure it on.

    Attributes:
        source_accuracy: On the sources' validation images.
        site_accuracy: On the labels, each by a model that had not learned it.
        site_interval: Its 95% interval, if the labels were drawn at random.
        site_labels: The number of those labels.
        teacher_agreement: On the site's held-out images.
        per_class: On the same labels.
        predicted: Each class's share of the predictions at the site.
    """

    source_accuracy: float | None
    site_accuracy: float | None
    site_interval: tuple[float, float] | None
    site_labels: int
    teacher_agreement: float | None
    per_class: dict[str, ClassScore] = field(default_factory=dict)
    predicted: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Evidence:
    """For each held-out image, whether the model is `right`, and whether it `agrees`."""

    validation: Predictions | None
    right: NDArray[np.bool_]
    agrees: NDArray[np.bool_]


def gather(model: Model, job: Job) -> Evidence:
    site, sources, agrees, validation = job.site, job.sources, np.zeros(0, bool), None
    if sources:
        rows = sources.validation
        validation = predict_rows(
            model, sources.dataset, rows, "Validating", keep_probabilities=True
        )
    found = predict_rows(model, site.dataset, site.held_out, "Checking")
    if job.teaching:
        agrees = job.teaching.answers[found.rows].argmax(axis=1) == found.predicted
    return Evidence(
        validation, replace(found, labels=site.labels[found.rows]).labelled.correct, agrees
    )


def harm(before: Evidence, after: Evidence, teacher_weight: float = 0) -> str | None:
    """What got worse, if anything did. Only a teacher that beats the parent may judge."""
    if before.validation and after.validation:
        loss = before.validation.accuracy - after.validation.accuracy
        if loss > _MOST_SOURCE_LOSS:
            return f"the sources' validation accuracy fell by {100 * loss:.1f} points"
    if _falls(before.right, after.right):
        return "the accuracy on the site's held-out labels fell"
    overruled = teacher_weight <= 0.5 or _falls(after.right, before.right)
    if _falls(before.agrees, after.agrees) and not overruled:
        return "it agrees less with the teacher on the site's held-out images"
    return None


def _falls(before: NDArray[np.bool_], after: NDArray[np.bool_]) -> bool:
    """By more than one standard error of the paired difference."""
    lost, gained = int((before & ~after).sum()), int((~before & after).sum())
    return lost - gained > sqrt(lost + gained)
