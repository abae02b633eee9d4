"""The source domains, decoded, checked and split."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from modekit.core.console import log
from modekit.core.data.dataset import DomainDataset, Problem, Split
from modekit.core.data.problems import (
    blank_problems,
    copy_problems,
    index_problems,
    leak_problems,
    name_problems,
    only_class,
)
from modekit.core.errors import InputError, listing
from modekit.core.images import Frame, Pixels
from modekit.core.scores import Integers
from modekit.train.config.settings import DataSettings
from modekit.train.data.cache import Shard, cache_folder, load_shard
from modekit.train.data.examples import Examples
from modekit.train.data.split import choose_validation

_PROBLEMS_SHOWN = 10


@dataclass(frozen=True)
class CachedPixels:
    """The decoded images of several domains, by row. `places` counts within each one's shard."""

    shards: list[Shard]
    domains: Integers
    places: Integers
    size: tuple[int, int]

    def __getitem__(self, rows: Integers) -> Pixels:
        pixels = np.empty((len(rows), *self.size, 3), np.uint8)
        domains, places = self.domains[rows], self.places[rows]
        for domain in np.unique(domains):
            pixels[domains == domain] = self.shards[domain].pixels[places[domains == domain]]
        return pixels


@dataclass(frozen=True)
class Sources:
    """The readable images of the sources. `training` and `validation` hold rows of `dataset`."""

    dataset: DomainDataset
    frame: Frame
    digests: NDArray[np.uint64]
    training: Integers
    validation: Integers
    problems: list[Problem]
    pixels: CachedPixels

    def columns(self, rows: Integers) -> tuple[Integers, Integers]:
        """The labels and the domains."""
        return self.dataset.labels[rows], self.dataset.domains[rows]

    def examples(self, rows: Integers) -> Examples:
        return Examples(rows, *self.columns(rows), self.pixels)


def load_sources(
    whole: DomainDataset,
    frame: Frame,
    data: DataSettings,
    seed: int,
    flip: bool = True,
    keep_pixels: bool = True,
) -> Sources:
    """Any test split of `whole` is only checked. `flip` says whether training mirrors images."""
    if bad := next(name_problems(whole), None):
        raise InputError(f"{bad.path}: {bad.message}.")
    indexed = whole.for_training()
    shards, broken, blank = _load_shards(indexed, frame, data, keep_pixels)
    digests = np.concatenate([shard.digests for shard in shards])
    shard_rows = np.concatenate([np.flatnonzero(shard.digests) for shard in shards])
    readable = np.ones(len(whole), bool)
    readable[whole.splits != Split.TEST] = digests != 0
    dataset, digests = indexed.where(digests != 0), digests[digests != 0]
    problems = [
        *broken,
        *index_problems(whole.where(readable), flip),
        *blank_problems(blank, frame),
        *copy_problems(dataset, digests),
        *_test_problems(whole, digests, frame, data),
    ]
    _report(problem for problem in problems if problem.kind != "one-class")
    if len(dataset.classes) < 2:
        raise InputError(f"In the sources, {only_class(dataset)}.")

    validates = choose_validation(dataset, digests, data.validation, seed)
    if not validates.any():
        raise InputError(
            "No image can be set aside for validation: within some domain, a class needs two "
            "different pictures, in different groups."
        )
    trained = set(dataset.domains[~validates].tolist())
    if idle := [name for i, name in enumerate(dataset.domain_names) if i not in trained]:
        raise InputError(f"{listing(idle)} has no training images. Leave it out with --sources.")
    training, validation = np.flatnonzero(~validates), np.flatnonzero(validates)
    pixels = CachedPixels(shards, dataset.domains, shard_rows, frame.size)
    return Sources(dataset, frame, digests, training, validation, problems, pixels)


def _load_shards(
    indexed: DomainDataset, frame: Frame, data: DataSettings, keep_pixels: bool
) -> tuple[list[Shard], list[Problem], list[str]]:
    """A shard for each domain, the unreadable images, and those of nearly one colour."""
    shards, broken, blank = [], list[Problem](), list[str]()
    for domain, name in enumerate(indexed.domain_names):
        paths = [indexed.path(row) for row in np.flatnonzero(indexed.domains == domain)]
        shard = load_shard(name, paths, frame, cache_folder(data.cache), keep_pixels)
        broken += (Problem("unreadable", paths[row], why) for row, why in shard.failures.items())
        blank += (paths[row] for row in shard.blank)
        if len(shard.failures) == len(paths):
            raise InputError(f"No image of {name} can be read. {paths[0]}: {shard.failures[0]}.")
        shards.append(shard)
    if len(broken) > data.max_broken * len(indexed):
        examples = listing((f"{problem.path} ({problem.message})" for problem in broken), 3)
        raise InputError(
            f"{len(broken)} of {len(indexed)} images cannot be read, more than the "
            f"{data.max_broken:.0%} allowed: {examples}. 'modekit check' lists them all. "
            "Fix them, or raise the limit with --set data.max_broken=SHARE."
        )
    return shards, broken, blank


def _test_problems(
    whole: DomainDataset, learned: NDArray[np.uint64], frame: Frame, data: DataSettings
) -> Iterator[Problem]:
    """Test images that cannot be read, or whose digests are among the `learned`."""
    paths, leaked = list[str](), list[bool]()
    for domain, name in enumerate(whole.domain_names):
        rows = np.flatnonzero((whole.domains == domain) & (whole.splits == Split.TEST))
        if own := [whole.path(row) for row in rows]:
            shard = load_shard(f"{name}'s test split", own, frame, cache_folder(data.cache), False)
            yield from (Problem("unreadable", own[row], why) for row, why in shard.failures.items())
            paths += own
            leaked += np.isin(shard.digests, learned).tolist()
    yield from leak_problems(paths, np.array(leaked, bool))


def _report(problems: Iterable[Problem]) -> None:
    by_kind = defaultdict(list)
    for problem in problems:
        by_kind[problem.kind].append(problem)
    for kind, found in by_kind.items():
        for problem in found[:_PROBLEMS_SHOWN]:
            log.warning("%s", problem)
        if len(found) > _PROBLEMS_SHOWN:
            log.warning(
                "%s: %d more; 'modekit check' lists all", kind, len(found) - _PROBLEMS_SHOWN
            )
