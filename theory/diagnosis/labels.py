"""The accuracy on a few labelled images of a site, with an interval that keeps its coverage."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from modekit.core.data.site import Site
from modekit.core.labelling.read import SiteLabels
from modekit.core.loading import digest
from modekit.core.model import Model
from modekit.core.predictions import predict_rows
from modekit.core.run import source_digests
from modekit.core.scores import UNLABELLED, Floats, clopper_pearson
from modekit.theory.diagnosis.observation import Observation
from modekit.theory.diagnosis.results import LabelledAccuracy

COVERAGE = 0.95
_DRAWS = 40_000

Mask = NDArray[np.bool_]


def measure_labels(
    model: Model, site: Site, seen: Observation, given: SiteLabels, agrees: Mask | None
) -> tuple[LabelledAccuracy | None, list[str]]:
    """`agrees` is where a referee that counts gives the model's answer, in the sample."""
    learned = source_digests(model) | {
        int(text, 16) for adaptation in model.card.adapted for text in adaptation.labelled
    }
    labels = np.full(len(site.dataset), UNLABELLED)
    labels[given.rows] = given.labels
    first, notes = seen.predictions[np.arange(min(len(given.rows), len(seen.paths)))], []
    if set(first.rows.tolist()) != set(given.rows.tolist()):
        notes.append(
            "The labels give no guarantee: they are not the random sample that 'modekit label' "
            "draws from these images with this --seed."
        )
    elif learned.isdisjoint(seen.digests[: len(first)]):
        count = int(np.flatnonzero(labels[first.rows] != UNLABELLED)[-1]) + 1
        own = labels[first.rows[:count]]
        found = from_random_sample(first.predicted[:count] == own, own == UNLABELLED, agrees)
        if found.skipped:
            notes.append(
                f"{found.skipped} images were skipped. The interval counts them as wrong at its "
                "lower end, and as right at its upper."
            )
        return found, notes
    return _without_guarantee(model, site, given.filled, learned, notes)


def _without_guarantee(
    model: Model, site: Site, given: SiteLabels, learned: Collection[int], notes: list[str]
) -> tuple[LabelledAccuracy | None, list[str]]:
    known = list[bool]()
    found = predict_rows(
        model,
        site.dataset,
        given.rows,
        "Scoring",
        inspect=lambda images: known.extend(digest(image) in learned for image in images),
    )
    right = found.predicted == given.labels[np.isin(given.rows, found.rows)]
    if any(known):
        right = right[~np.array(known)]
        notes.append(
            f"The labels give no guarantee: the model was trained on {sum(known)} of those "
            "images, which are left out. Draw new ones, with another --seed."
        )
    if not len(right):
        return None, notes
    interval = clopper_pearson(int(right.sum()), len(right))
    return LabelledAccuracy(len(right), 0, float(right.mean()), interval, None, False), notes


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
