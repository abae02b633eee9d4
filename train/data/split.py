"""Choosing the validation images, and doubting a score on them."""

from collections import Counter

import numpy as np

from modekit.core.console import log
from modekit.core.data.copies import components
from modekit.core.data.dataset import DomainDataset, Split
from modekit.core.lineage import Mask
from modekit.core.loading import Keys
from modekit.core.predictions import Predictions
from modekit.core.scores import Integers

_ONE_SIDED_95 = 1.645


def choose_validation(
    dataset: DomainDataset,
    keys: Keys,
    share: float,
    seed: int,
    learned: Mask | bool = False,
    scenes: Integers | None = None,
) -> Mask:
    """Which images validate: a domain's official ones, or else a share of each of its classes.

    None that a parent or a teacher `learned` does, nor a picture that has two labels. Copies, the
    near copies that share one of `scenes`, and the members of a group go to one side together,
    even against an official split. The order of choice comes from the seed and the ids, so it
    depends on no size or name, nor on which other domains are there.
    """
    pictures = np.unique(keys["digest"], return_inverse=True)[1]
    units = _units(dataset, pictures, pictures if scenes is None else scenes)
    disputed = np.bincount(pictures, dataset.labels != dataset.labels[_firsts(pictures)]) > 0
    barred = disputed[pictures] | learned
    official = (dataset.splits & (Split.VALIDATION | Split.TRAIN)) == Split.VALIDATION
    has_official = np.isin(dataset.domains, dataset.domains[official])
    parted = np.bincount(units, (has_official & ~official) | barred) > 0
    chosen = (np.bincount(units, official) > 0) & ~parted
    # A domain or a class that is left without official validation images gives some of its own.
    settled = np.isin(dataset.domains, dataset.domains[chosen[units] & official])
    settled &= np.isin(dataset.labels, dataset.labels[chosen[units]]) | ~settled.all()
    must_train = np.bincount(units, (settled & ~official) | barred) > 0

    strata = dataset.domains * len(dataset.classes) + dataset.labels
    sizes, taken = np.bincount(strata).tolist(), np.bincount(strata, chosen[units]).tolist()
    quotas = [max(1, round(share * size)) for size in sizes]
    ranks = np.full(len(chosen), np.iinfo(np.uint64).max, np.uint64)
    multiplier = np.random.default_rng(seed).integers(2**64, dtype=np.uint64) | np.uint64(1)
    np.minimum.at(ranks, units, keys["id"] * multiplier)

    members = strata[np.argsort(units, kind="stable")].tolist()
    bounds = [0, *np.cumsum(np.bincount(units)).tolist()]
    order = np.argsort(ranks, kind="stable")
    large = set[int]()
    for unit in (queue := order[~(chosen | must_train)[order]].tolist()):
        own = members[bounds[unit] : bounds[unit + 1]]
        counts = Counter(own).items() if len(own) > 1 else [(own[0], 1)]
        if unit not in large and any(2 * n > sizes[stratum] > n for stratum, n in counts):
            large.add(unit)  # most of a class validates only if nothing else can
            queue.append(unit)
            continue
        wanted = any(taken[s] < (1 if unit in large else quotas[s]) for s, _ in counts)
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


def _firsts(numbers: Integers) -> Integers:
    """For each row, the first that has its number."""
    _, firsts, inverse = np.unique(numbers, return_index=True, return_inverse=True)
    return firsts[inverse]


def _units(dataset: DomainDataset, pictures: Integers, scenes: Integers) -> Integers:
    """A number for each image, shared by all that a picture, a scene or a group links."""
    firsts: dict[str, int] = {}
    groups = [
        firsts.setdefault(entry.group, row) if entry.group else row
        for row, entry in enumerate(dataset.entries)
    ]
    linked = np.concatenate([groups, _firsts(pictures), _firsts(scenes)])
    return components(len(dataset), np.stack([np.tile(np.arange(len(dataset)), 3), linked]))
