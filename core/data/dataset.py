"""The index of a data set."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from modekit.core.data.names import Split, domain_key, name_key
from modekit.core.data.parquet import image_path
from modekit.core.errors import InputError, unknown
from modekit.core.scores import UNLABELLED, Integers

__all__ = ["DomainDataset", "Entry", "NoLabelsError", "Problem", "Split", "name_key"]

MAX_CLASSES = 50_000


class NoLabelsError(InputError):
    """There are images, but nothing that gives their classes."""


@dataclass(frozen=True)
class Problem:
    """One that `stops` training ends with the options that settle it."""

    kind: str
    path: str
    message: str
    stops: bool = False

    def __str__(self) -> str:
        return f"{self.kind}: {self.path}: {self.message}"


class Entry(NamedTuple):
    """One image, as a layout's reader finds it.

    `file` is relative to the root, or absolute. An unlabelled image has an empty `label`.
    """

    file: str
    label: str
    domain: str
    split: Split = Split.NONE
    group: str = ""


@dataclass(frozen=True)
class DomainDataset:
    """Images with their labels, domains, official splits and groups, in a stable order.

    `origins` are the folder, the tables and the lists that it was read from, and none for
    a DataFrame. In a folder that needs no labels, `unsupported` counts the images whose format
    is not read. `class_map` is the option `classes`, and `named` has the keys of the classes
    that it gave.
    """

    root: Path
    layout: str
    entries: list[Entry]
    classes: tuple[str, ...]
    domain_names: tuple[str, ...]
    labels: Integers
    domains: Integers
    splits: Integers
    problems: tuple[Problem, ...] = ()
    origins: tuple[Path, ...] = ()
    unsupported: int = 0
    class_map: Mapping[str, str] = field(default_factory=dict)
    named: frozenset[str] = frozenset()

    @classmethod
    def of(
        cls, root: Path, layout: str, entries: Iterable[Entry], problems: Iterable[Problem] = ()
    ) -> "DomainDataset":
        """Number the classes and domains by name, across all the entries."""
        entries = sorted(entries, key=lambda entry: (entry.domain, entry.file))
        spellings = _spellings(entries)
        if len(spellings) > MAX_CLASSES:
            raise InputError(
                f"{root} has {len(spellings):,} classes, and the limit is {MAX_CLASSES:,}. "
                "Are these the labels?"
            )
        labels = {key: label for label, key in enumerate(sorted(spellings))}
        known = labels | {"": UNLABELLED}
        numbers = {name: known[name_key(name)] for name in {entry.label for entry in entries}}
        domains = {name: i for i, name in enumerate(sorted({entry.domain for entry in entries}))}
        return cls(
            root=root,
            layout=layout,
            entries=entries,
            classes=tuple(spellings[key] for key in labels),
            domain_names=tuple(domains),
            labels=np.array([numbers[entry.label] for entry in entries], np.int64),
            domains=np.array([domains[entry.domain] for entry in entries], np.int64),
            splits=np.array([entry.split for entry in entries], np.int64),
            problems=tuple(problems),
        )

    @property
    def name(self) -> str:
        return str(self.origins[0]) if self.origins else "the table"

    def __len__(self) -> int:
        return len(self.entries)

    def path(self, row: int | np.integer) -> str:
        return image_path(self.root, self.entries[row].file)

    def inputs(self) -> Iterator[Path | str]:
        """All that no output may replace."""
        yield from self.origins
        yield from map(self.path, range(len(self)))

    def counts(self) -> Integers:
        """Labelled images by domain and class."""
        counts = np.zeros((len(self.domain_names), len(self.classes)), np.int64)
        labelled = self.labels != UNLABELLED
        np.add.at(counts, (self.domains[labelled], self.labels[labelled]), 1)
        return counts

    def labels_among(self, classes: Sequence[str]) -> Integers:
        """The labels as a model with these classes numbers them. Others count as unlabelled."""
        known = {name_key(name): label for label, name in enumerate(classes)}
        numbers = [known.get(name_key(name), UNLABELLED) for name in self.classes]
        return np.array([*numbers, UNLABELLED])[self.labels]

    def find_domain(self, name: str) -> str:
        """The domain that a user means by `name`."""
        if name in self.domain_names:
            return name
        matches = [known for known in self.domain_names if domain_key(known) == domain_key(name)]
        if len(matches) != 1:
            raise unknown("domain", name, self.domain_names)
        return matches[0]

    def where(self, mask: NDArray[np.bool_]) -> "DomainDataset":
        """Some of the images. Only their own classes and domains remain."""
        if mask.all():
            return self
        entries = list(compress(self.entries, mask))
        labels = np.unique(np.append(self.labels[mask], UNLABELLED), return_inverse=True)[1]
        names, domains = np.unique(self.domains[mask], return_inverse=True)
        return replace(
            self,
            entries=entries,
            classes=tuple(name for _, name in sorted(_spellings(entries).items())),
            domain_names=tuple(self.domain_names[domain] for domain in names),
            labels=labels[:-1] - 1,
            domains=domains,
            splits=self.splits[mask],
        )

    def only(self, names: Sequence[str]) -> "DomainDataset":
        return self.where(np.isin(self.domains, [self.domain_names.index(n) for n in names]))

    def for_testing(self) -> "DomainDataset":
        """Each domain's test split, or all of a domain that has none."""
        test = (self.splits & Split.TEST) > 0
        return self.where(test | ~np.isin(self.domains, self.domains[test]))

    def for_training(self) -> "DomainDataset":
        """Without the images that are set aside for testing alone."""
        return self.where(self.splits != Split.TEST)


def _spellings(entries: Iterable[Entry]) -> dict[str, str]:
    """Each class's commonest."""
    spellings: dict[str, str] = {}
    for name, _ in Counter(entry.label for entry in entries if entry.label).most_common():
        spellings.setdefault(name_key(name), unicodedata.normalize("NFC", name).strip())
    return spellings
