"""Which source images a model is fitted on, and which judge it."""

from dataclasses import dataclass

import numpy as np

from modekit.core.sampling import ranks
from modekit.core.scores import Integers
from modekit.train.data.sources import Sources

_MOST_FOLDS = 5


@dataclass(frozen=True)
class Fold:
    """Positions to fit on, and positions to judge on.

    `held_out` are the sources of the latter, or empty where they are validation images.
    """

    fitted: Integers
    judged: Integers
    held_out: tuple[int, ...] = ()


def leave_sources_out(sources: Sources, rows: Integers) -> list[Fold]:
    """Folds over `rows` that leave out each source in turn, or a fifth of them where they are many.

    An image is not judged if the other sources lack its class, or have a copy of it. Where that
    leaves nothing, as with one source, the validation images judge.
    """
    dataset, folds = sources.dataset, []
    labels, domains, count = dataset.labels[rows], dataset.domains[rows], len(dataset.domain_names)
    for first in range(min(count, _MOST_FOLDS)):
        held_out = tuple(range(first, count, _MOST_FOLDS))
        fitted = ~np.isin(domains, held_out)
        copies = np.isin(
            sources.digests[rows], sources.digests[~np.isin(dataset.domains, held_out)]
        )
        judged = np.isin(labels, labels[fitted]) & ~copies
        if len(np.unique(labels[judged])) > 1:
            folds.append(Fold(np.flatnonzero(fitted), np.flatnonzero(judged), held_out))
    return folds or [validation_fold(sources, rows)]


def validation_fold(sources: Sources, rows: Integers) -> Fold:
    validates = np.isin(rows, sources.validation)
    return Fold(np.flatnonzero(~validates), np.flatnonzero(validates))


def judging_rows(sources: Sources, among: Integers, most: int) -> Integers:
    """Up to `most` of each source, or of each side where the validation images must judge."""
    rows = sample_rows(sources, among, most)
    if leave_sources_out(sources, rows)[0].held_out:
        return rows
    sides = (np.intersect1d(among, side) for side in (sources.training, sources.validation))
    return np.union1d(*(sample_rows(sources, side, most) for side in sides))


def sample_rows(sources: Sources, among: Integers, most: int) -> Integers:
    """Up to `most` rows of each source, with its classes in proportion. Every class keeps one.

    The pixels alone decide, so that every seed, target and naming of the classes reuses the same
    features, and a larger sample holds a smaller one.
    """
    labels, domains = sources.columns(among)
    strata, digests = domains * (labels.max() + 1) + labels, sources.digests[among]
    place = ranks(strata, digests) / np.bincount(strata)[strata]
    return among[(ranks(domains, digests, place) < most) | (place == 0)]
