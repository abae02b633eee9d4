"""Choosing the validation images, and doubting a score on them."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from modekit.core.console import log
from modekit.core.data.dataset import DomainDataset, Split
from modekit.core.predictions import Predictions
from modekit.core.scores import Integers, group_accuracies

_ONE_SIDED_95 = 1.645


def choose_validation(
    dataset: DomainDataset, digests: NDArray[np.uint64], share: float, seed: int
) -> NDArray[np.bool_]:
    """Which images validate: a domain's official ones, or else a share of each of its classes.

    Copies of a picture and the members of a group go to one side together, even against an
    official split. The order of choice comes from the seed and the pixels, so a domain's split
    depends neither on file names nor on which other domains are there.
    """
    units = _units(dataset, digests)
    official = (dataset.splits & (Split.VALIDATION | Split.TRAIN)) == Split.VALIDATION
    settled = np.isin(dataset.domains, dataset.domains[official])
    must_train = np.bincount(units, settled & ~official) > 0
    chosen = (np.bincount(units, official) > 0) & ~must_train

    strata = dataset.domains * len(dataset.classes) + dataset.labels
    sizes = np.bincount(strata)
    quotas = np.maximum(1, np.round(share * sizes))
    taken = np.bincount(strata, chosen[units])
    ranks = np.full(len(chosen), np.iinfo(np.uint64).max, np.uint64)
    multiplier = np.random.default_rng(seed).integers(2**64, dtype=np.uint64) | np.uint64(1)
    np.minimum.at(ranks, units, digests * multiplier)

    members = strata[np.argsort(units, kind="stable")].tolist()
    bounds = [0, *np.cumsum(np.bincount(units)).tolist()]
    order = np.argsort(ranks, kind="stable")
    for unit in order[~(chosen | must_train)[order]].tolist():
        counts = Counter(members[bounds[unit] : bounds[unit + 1]]).items()
        wanted = any(taken[stratum] < quotas[stratum] for stratum, _ in counts)
        if wanted and all(taken[stratum] + n < sizes[stratum] for stratum, n in counts):
            chosen[unit] = True
            for stratum, n in counts:
                taken[stratum] += n
    return np.asarray(chosen[units])


def warn_if_chance(validation: Predictions) -> None:
    """The balanced accuracy is judged, so that always naming the commonest class is chance too."""
    sizes = np.unique(validation.labels, return_counts=True)[1]
    score, chance = group_accuracies(validation.correct, validation.labels).mean(), 1 / len(sizes)
    spread = chance * np.sqrt((chance * (1 - chance) / sizes).sum())
    if score < 1 and score <= chance + _ONE_SIDED_95 * spread:
        log.warning(
            "The validation score is no better than chance: a balanced accuracy of %.0f%% on %d "
            "images, where guessing gives about %.0f%%. Look at the images and their labels with "
            "'modekit check DATA --sheet FILE.png', or train for longer",
            *(100 * score, len(validation), 100 * chance),
        )


def _units(dataset: DomainDataset, digests: NDArray[np.uint64]) -> Integers:
    """A number for each image, shared by all that are linked through a picture or a group."""
    pictures = np.unique(digests, return_inverse=True)[1]
    firsts: dict[str, int] = {}
    linked = [
        firsts.setdefault(entry.group, picture) if entry.group else picture
        for entry, picture in zip(dataset.entries, pictures.tolist(), strict=True)
    ]
    graph = coo_array((np.ones(len(linked)), (pictures, linked)), shape=(pictures.max() + 1,) * 2)
    return np.asarray(connected_components(graph, directed=False)[1][pictures], np.int64)
