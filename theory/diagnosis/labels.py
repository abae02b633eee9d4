"""The accuracy on a few labelled images of a site, with an interval that keeps its coverage."""

from dataclasses import dataclass, replace

import numpy as np

from modekit.core.card import Card, SiteRecord
from modekit.core.labelling.read import SiteLabels
from modekit.core.labelling.scores import interval_with
from modekit.core.lineage import Mask
from modekit.core.scores import ClassScore, Floats, class_scores
from modekit.theory.diagnosis import shift
from modekit.theory.diagnosis.observation import Observation
from modekit.theory.diagnosis.results import LabelledAccuracy

COVERAGE = 0.95
_DRAWS = 40_000
_LEAST_COMPARED = 20


@dataclass(frozen=True)
class Measured:
    """The labels are `outdated` if the site's other images look unlike the labelled ones."""

    accuracy: LabelledAccuracy
    per_class: dict[str, ClassScore]
    outdated: bool = False


def measure_labels(
    card: Card, seen: Observation, given: SiteLabels, agrees: Mask | None
) -> tuple[Measured | None, list[str]]:
    """`agrees` is where a referee that counts gives the model's answer, in the sample.

    Without the images that the model has seen, a random sample is one of the site's others. The
    labels that `adapt` learned count as it scored them.
    """
    found, random, notes = seen.predictions.decided(card), bool(given.drawn.any()), []
    rows = given.rows[given.drawn] if random else given.rows
    listed = np.isin(found.rows, rows)
    own = listed & ~seen.learned
    known = dict(zip(given.rows.tolist(), given.labels.tolist(), strict=True))
    labels = np.array([known[row] for row in found.rows[own].tolist()], np.int64)
    predicted, learned = found.predicted[own], 0
    if (site := card.site) and seen.adapted and site.random and (random or not own.any()):
        labels = np.append(labels, site.labels).astype(np.int64)
        predicted = np.append(predicted, site.predicted).astype(np.int64)
        learned, random = len(site.labels), True
    if not len(labels):
        return None, ["The model has seen all the labelled images, so they measure nothing."]
    right, per_class = predicted == labels, class_scores(predicted, labels, card.classes)
    if not random:
        return Measured(replace(from_random_sample(right), coverage=None), per_class), [
            "The labels give no guarantee: they are not a random sample that 'modekit label' drew."
        ]
    if agrees is not None and not (learned or given.skipped or card.operating_point):
        accuracy = narrowed(right, agrees[own], agrees[~seen.learned])
    else:
        folds = bool(learned and site and site.out_of_fold)
        accuracy = replace(from_random_sample(right, given.skipped, folds), learned=learned)
    if given.skipped:
        notes.append(
            f"{given.skipped} images were skipped. The interval counts them as wrong at its lower "
            "end, and as right at its upper."
        )
    if outdated := _differ(seen.signatures[~listed], seen.signatures[listed]):
        notes.append(
            "Many images look unlike the labelled ones, so they likely came later. The labels do "
            "not cover those, and the range is wider. Label more."
        )
    return Measured(accuracy, per_class, outdated), notes


def of_adaptation(site: SiteRecord, classes: tuple[str, ...]) -> Measured:
    labels, predicted = np.array(site.labels), np.array(site.predicted)
    accuracy = replace(
        from_random_sample(predicted == labels, site.skipped, site.out_of_fold), learned=len(labels)
    )
    return Measured(accuracy, class_scores(predicted, labels, classes))


def _differ(others: Floats, labelled: Floats) -> bool:
    if min(len(others), len(labelled)) < _LEAST_COMPARED:
        return False
    return shift.is_apart(shift.separation(others, [labelled]), len(others), len(labelled))


def from_random_sample(right: Mask, skipped: int = 0, folds: bool = False) -> LabelledAccuracy:
    interval = interval_with(int(right.sum()), len(right), skipped, folds)
    return LabelledAccuracy(len(right), skipped, float(right.mean()), interval, COVERAGE, False)


def narrowed(right: Mask, own: Mask, agrees: Mask) -> LabelledAccuracy:
    """A referee `agrees` with some of the sample, and with the `own` of the labelled images."""
    if len(agrees) < 2 * len(right):
        return from_random_sample(right)
    tail = (1 - COVERAGE) / 2
    low = float(np.quantile(_lower_limits(right, own, agrees), tail))
    high = 1 - float(np.quantile(_lower_limits(~right, own, agrees), tail))
    accuracy = _stratified(right, own, agrees)
    return LabelledAccuracy(len(right), 0, accuracy, (low, high), COVERAGE, True)


def _stratified(right: Mask, own: Mask, agrees: Mask) -> float:
    if own.all() or not own.any():
        return float(right.mean())
    return float(
        np.average([right[own].mean(), right[~own].mean()], 0, [agrees.sum(), (~agrees).sum()])
    )


def _lower_limits(hits: Mask, own: Mask, agrees: Mask) -> Floats:
    """Draws from the melded lower confidence distribution (Fay, Proschan and Brittain, 2015).

    The images where the referee agrees, and the others, each have Clopper and Pearson's. Their
    shares are known from the whole sample.
    """
    random = np.random.default_rng(0)
    share = random.beta(agrees.sum() + 0.5, (~agrees).sum() + 0.5, _DRAWS)
    agreeing, others = (
        random.beta(part.sum(), (~part).sum() + 1, _DRAWS) if part.any() else 0
        for part in (hits[own], hits[~own])
    )
    return share * agreeing + (1 - share) * others
