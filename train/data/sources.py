"""The source domains, decoded, checked and split."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from modekit.core.console import log
from modekit.core.data.copies import Thumbnails
from modekit.core.data.dataset import DomainDataset, Problem, Split
from modekit.core.data.problems import (
    blank_problems,
    content_problems,
    copy_problems,
    index_problems,
    leak_problems,
    name_problems,
    near_copy_problems,
    only_class,
)
from modekit.core.errors import InputError, listing
from modekit.core.images import Frame, Pixels
from modekit.core.lineage import Lineage, Use
from modekit.core.loading import Keys
from modekit.core.scores import Integers
from modekit.train.config.settings import Settings
from modekit.train.data.cache import Keep, Shard
from modekit.train.data.copies import Reader, scenes_of
from modekit.train.data.examples import Examples
from modekit.train.data.split import choose_validation

_PROBLEMS_SHOWN = 10
_FILES_OPENED = 200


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

    def thumbnails(self) -> Thumbnails:
        return np.concatenate([shard.thumbnails[shard.keys["id"] != 0] for shard in self.shards])


@dataclass(frozen=True)
class Sources:
    """The readable images of the sources. `training` and `validation` hold rows of `dataset`."""

    dataset: DomainDataset
    frame: Frame
    keys: Keys
    training: Integers
    validation: Integers
    problems: list[Problem]
    pixels: CachedPixels

    @property
    def digests(self) -> NDArray[np.uint64]:
        return self.keys["digest"]

    @property
    def training_by_id(self) -> Integers:
        """The training rows in an order that is as good as random, and the same in every run."""
        return self.training[np.argsort(self.keys["id"][self.training])]

    def columns(self, rows: Integers) -> tuple[Integers, Integers]:
        """The labels and the domains."""
        return self.dataset.labels[rows], self.dataset.domains[rows]

    def examples(self, rows: Integers) -> Examples:
        return Examples(rows, *self.columns(rows), self.pixels)


def load_sources(
    whole: DomainDataset,
    settings: Settings,
    read: Reader,
    keep: Keep,
    seen: Lineage,
    asks: bool,
    reported: set[Problem],
) -> Sources:
    """Any test split of `whole` is only checked. `seen` is what parents and teachers have seen.

    If it `asks`, a doubt that only the user can settle is an error. Problems that were
    `reported` are not told again, and the new ones are added.
    """
    data, frame = settings.data, settings.frame
    if bad := next(name_problems(whole), None):
        raise InputError(f"{bad.path}: {bad.message}.")
    if asks:
        refuse_doubts(index_problems(whole, flip=False))
    indexed = whole.for_training()
    if len(indexed) < len(whole):
        log.info("%d source images are in a test split, and unused", len(whole) - len(indexed))
    shards, broken, blank = _load_shards(indexed, read, keep, data.max_broken)
    keys = np.concatenate([shard.keys for shard in shards])
    shard_rows = np.concatenate([np.flatnonzero(shard.keys["id"]) for shard in shards])
    readable = np.ones(len(whole), bool)
    readable[whole.splits != Split.TEST] = keys["id"] != 0
    dataset, keys = indexed.where(keys["id"] != 0), keys[keys["id"] != 0]
    pixels, scenes, near = CachedPixels(shards, dataset.domains, shard_rows, frame.size), None, []
    if data.near_copies:
        scenes = scenes_of([dataset], keys, pixels.thumbnails(), read)
        near = list(near_copy_problems(dataset, keys["digest"], scenes))
        if asks:
            refuse_doubts(near)
        elif any(problem.stops for problem in near):
            scenes, near = None, []
    problems = [
        *broken,
        *index_problems(whole.where(readable), settings.augment.flip is True and keep == "stored"),
        *blank_problems(blank, frame),
        *content_problems(keys["path"].tolist(), _FILES_OPENED),
        *copy_problems(dataset, keys["digest"]),
        *near,
        *_test_problems(whole, keys["digest"], read),
    ]
    report(each for each in problems if each.kind != "one-class" and each not in reported)
    reported.update(problems)
    if len(dataset.classes) < 2:
        raise InputError(f"In the sources, {only_class(dataset)}.")

    learned = seen.has_seen(keys, frame, Use.LEARNED)
    validates = choose_validation(dataset, keys, data.validation, settings.seed, learned, scenes)
    if not validates.any() and near and not asks:
        validates = choose_validation(dataset, keys, data.validation, settings.seed, learned)
    if not validates.any():
        raise InputError(
            "No image can be set aside for validation: within some domain, a class needs two "
            "different pictures, in different groups"
            + (", of which no parent or teacher learned one." if learned.any() else ".")
            + " Near copies count as one, unless you add --set data.near_copies=false" * bool(near)
        )
    trained = set(dataset.domains[~validates].tolist())
    if idle := [name for i, name in enumerate(dataset.domain_names) if i not in trained]:
        raise InputError(f"{listing(idle)} has no training images. Leave it out with --sources.")
    training, validation = np.flatnonzero(~validates), np.flatnonzero(validates)
    return Sources(dataset, frame, keys, training, validation, problems, pixels)


def _load_shards(
    indexed: DomainDataset, read: Reader, keep: Keep, max_broken: float
) -> tuple[list[Shard], list[Problem], list[str]]:
    """A shard for each domain, the unreadable images, and those of nearly one colour."""
    shards, broken, blank = [], list[Problem](), list[str]()
    for domain, name in enumerate(indexed.domain_names):
        paths = [indexed.path(row) for row in np.flatnonzero(indexed.domains == domain)]
        shard = read.shard(name, paths, keep)
        broken += (Problem("unreadable", paths[row], why) for row, why in shard.failures.items())
        blank += (paths[row] for row in shard.blank)
        if len(shard.failures) == len(paths):
            raise InputError(f"No image of {name} can be read. {paths[0]}: {shard.failures[0]}.")
        shards.append(shard)
    if len(broken) > max_broken * len(indexed):
        examples = listing((f"{problem.path} ({problem.message})" for problem in broken), 3)
        raise InputError(
            f"{len(broken)} of {len(indexed)} images cannot be read, more than the "
            f"{max_broken:.0%} allowed: {examples}. 'modekit check' lists them all. "
            "Fix them, or raise the limit with --set data.max_broken=SHARE."
        )
    return shards, broken, blank


def _test_problems(
    whole: DomainDataset, learned: NDArray[np.uint64], read: Reader
) -> Iterator[Problem]:
    """Test images that cannot be read, or whose digests are among the `learned`."""
    paths, leaked = list[str](), list[bool]()
    for domain, name in enumerate(whole.domain_names):
        rows = np.flatnonzero((whole.domains == domain) & (whole.splits == Split.TEST))
        if own := [whole.path(row) for row in rows]:
            shard = read.shard(f"{name}'s test split", own, "none")
            yield from (Problem("unreadable", own[row], why) for row, why in shard.failures.items())
            paths += own
            leaked += np.isin(shard.keys["digest"], learned).tolist()
    yield from leak_problems(paths, np.array(leaked, bool))


def refuse_doubts(problems: Iterable[Problem]) -> None:
    """Stop for those that only the user can settle. One class is refused once it is certain."""
    if doubts := [each for each in problems if each.stops and each.kind != "one-class"]:
        lines = [*map(str, doubts[:_PROBLEMS_SHOWN])]
        lines += ["'modekit check' lists more"] * (len(doubts) > _PROBLEMS_SHOWN)
        raise InputError(
            "\n".join(["Training on this data could give a wrong model or score.", *lines])
        )


def report(problems: Iterable[Problem]) -> None:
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
