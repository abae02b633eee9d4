"""Choosing the validation images, and doubting a score on them."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from modekit.core.console import log
from modekit.core.data.dataset import DomainDataset, Split
from modekit.core.lineage import Mask
from modekit.core.loading import Keys
from modekit.core.predictions import Predictions
from modekit.core.scores import Integers

_ONE_SIDED_95 = 1.645


def choose_validation(
    dataset: DomainDataset, keys: Keys, share: float, seed: int, learned: Mask | bool = False
) -> Mask:
    """Which images validate: a domain's official ones, or else a share of each of its classes.

    None that a parent or a teacher `learned` does. Copies of a picture and the members of a group
    go to one side together, even against an official split. The order of choice comes from the
    seed and the ids, so it depends on no size or name, nor on which other domains are there.
    """
    units = _units(dataset, keys["digest"])
    official = (dataset.splits & (Split.VALIDATION | Split.TRAIN)) == Split.VALIDATION
    settled = np.isin(dataset.domains, dataset.domains[official])
    must_train = np.bincount(units, (settled & ~official) | learned) > 0
    chosen = (np.bincount(units, official) > 0) & ~must_train

    strata = dataset.domains * len(dataset.classes) + dataset.labels
    sizes, taken = np.bincount(strata).tolist(), np.bincount(strata, chosen[units]).tolist()
    quotas = [max(1, round(share * size)) for size in sizes]
    ranks = np.full(len(chosen), np.iinfo(np.uint64).max, np.uint64)
    multiplier = np.random.default_rng(seed).integers(2**64, dtype=np.uint64) | np.uint64(1)
    np.minimum.at(ranks, units, keys["id"] * multiplier)

    members = strata[np.argsort(units, kind="stable")].tolist()
    bounds = [0, *np.cumsum(np.bincount(units)).tolist()]
    order = np.argsort(ranks, kind="stable")
    for unit in order[~(chosen | must_train)[order]].tolist():
        own = members[bounds[unit] : bounds[unit + 1]]
        counts = Counter(own).items() if len(own) > 1 else [(own[0], 1)]
        wanted = any(taken[stratum] < quotas[stratum] for stratum, _ in counts)
        if wanted and all(taken[stratum] + n < sizes[stratum] for stratum, n in counts):
            chosen[unit] = True
            for stratum, n in counts:
                taken[stratum] += n
    return np.asarray(chosen[units])


def warn_if_chance(validation: Predictions) -> None:
    """The balanced accuracy is judged, so that always naming the commonest class is chance too."""
    sizes = np.unique(validation.labels, return_counts=True)[1]
    score, chance = validation.balanced_accuracy, 1 / len(sizes)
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
