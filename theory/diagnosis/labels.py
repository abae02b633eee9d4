"""The accuracy on a few labelled images of a site, with an interval that keeps its coverage."""

import numpy as np

from modekit.core.data.site import Site
from modekit.core.labelling.read import SiteLabels
from modekit.core.lineage import Lineage, Mask
from modekit.core.model import Model
from modekit.core.predictions import predict_rows
from modekit.core.scores import UNLABELLED, Floats, Integers, clopper_pearson
from modekit.theory.diagnosis.observation import Observation
from modekit.theory.diagnosis.results import LabelledAccuracy

COVERAGE = 0.95
_DRAWS = 40_000


def measure_labels(
    model: Model, site: Site, seen: Observation, given: SiteLabels, agrees: Mask | None
) -> tuple[LabelledAccuracy | None, list[str]]:
    """`agrees` is where a referee that counts gives the model's answer, in the sample.

    Without the images that the model has seen, a random sample is one of the site's others.
    """
    labels = np.full(len(site.dataset), UNLABELLED)
    labels[given.rows] = given.labels
    if set(seen.predictions.rows[: len(given.rows)].tolist()) != set(given.rows.tolist()):
        return _without_guarantee(model, site, given.filled.rows, labels), [
            "The labels give no guarantee: they are not the random sample that 'modekit label' "
            "draws from these images with this --seed."
        ]
    fresh = seen.predictions[~seen.learned]
    own = labels[fresh.rows]
    if not len(filled := np.flatnonzero(own != UNLABELLED)):
        return None, ["The model has seen all the labelled images, so they measure nothing."]
    own, agrees = own[: filled[-1] + 1], None if agrees is None else agrees[~seen.learned]
    found = from_random_sample(fresh.predicted[: len(own)] == own, own == UNLABELLED, agrees)
    skipped = (
        f"{found.skipped} images were skipped. The interval counts them as wrong at its lower "
        "end, and as right at its upper."
    )
    return found, [skipped] * bool(found.skipped)


def _without_guarantee(
    model: Model, site: Site, rows: Integers, labels: Integers
) -> LabelledAccuracy | None:
    found = predict_rows(model, site.dataset, rows, "Scoring")
    found = found[~Lineage.of(model).has_seen(found.keys, model.card.frame)]
    if not len(right := found.predicted == labels[found.rows]):
        return None
    interval = clopper_pearson(int(right.sum()), len(right))
    return LabelledAccuracy(len(right), 0, float(right.mean()), interval, None, False)


def from_random_sample(right: Mask, skipped: Mask, agrees: Mask | None) -> LabelledAccuracy:
    """The labelled images are the first of those that `agrees` has."""
    hopeful, count = right | skipped, len(right)
    if agrees is None or len(agrees) < 2 * count:
        low = clopper_pearson(int(right.sum()), count, COVERAGE)[0]
        high = clopper_pearson(int(hopeful.sum()), count, COVERAGE)[1]
        accuracy, narrowed = float(right[~skipped].mean()), False
    else:
        tail = (1 - COVERAGE) / 2
        low = float(np.quantile(_lower_limits(right, agrees), tail))
        high = 1 - float(np.quantile(_lower_limits(~hopeful, agrees), tail))
        accuracy, narrowed = _stratified(right[~skipped], agrees[:count][~skipped], agrees), True
    labelled = count - int(skipped.sum())
    return LabelledAccuracy(labelled, count - labelled, accuracy, (low, high), COVERAGE, narrowed)


def _stratified(right: Mask, own: Mask, agrees: Mask) -> float:
    if own.all() or not own.any():
        return float(right.mean())
    return float(
        np.average([right[own].mean(), right[~own].mean()], 0, [agrees.sum(), (~agrees).sum()])
    )


def _lower_limits(hits: Mask, agrees: Mask) -> Floats:
    """Draws from the melded lower confidence distribution (Fay, Proschan and Brittain, 2015).

    The images where the referee agrees, and the others, each have Clopper and Pearson's. Their
    shares are known from the whole sample.
    """
    random, own = np.random.default_rng(0), agrees[: len(hits)]
    share = random.beta(agrees.sum() + 0.5, (~agrees).sum() + 0.5, _DRAWS)
    agreeing, others = (
        random.beta(part.sum(), (~part).sum() + 1, _DRAWS) if part.any() else 0
        for part in (hits[own], hits[~own])
    )
    return share * agreeing + (1 - share) * others
