"""A site: images that need no labels, in a random order that their bytes decide."""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from typing import Any

import numpy as np

from modekit.core.data.dataset import DomainDataset
from modekit.core.data.index import Data, index_dataset
from modekit.core.data.reading import flags_of, index_options
from modekit.core.errors import InputError
from modekit.core.files import StrPath, open_bytes
from modekit.core.scores import Integers

SAMPLE = 500  # a diagnosis reads these, and labels are drawn from among them
_MOST_FINGERPRINTS = 20_000
_FINGERPRINT_BYTES = 2048


@dataclass(frozen=True)
class Site:
    """`order` has the rows of `dataset` to sample, of which any beginning is a random sample.

    `reading` are the options that it was read with, and `data` the new place of a run's data set.
    """

    name: str
    dataset: DomainDataset
    order: Integers
    reading: Mapping[str, Any] = field(default_factory=dict)
    data: StrPath | None = None

    @classmethod
    def of(cls, name: str, dataset: DomainDataset, seed: int) -> "Site":
        paths = [dataset.path(row) for row in range(len(dataset))]
        return cls(name, dataset, np.array(_shuffle(paths, name, seed)))

    def flags(self) -> list[str]:
        """With which another command reads it alike."""
        return flags_of({**self.reading, "data": self.data})

    @property
    def paths(self) -> list[str]:
        return [self.dataset.path(row) for row in self.order]


def open_site(
    place: Data | Site, classes: Collection[str], seed: int, reading: Mapping[str, Any] = {}
) -> Site:
    """Any folder of images, or a table. A folder named after a class labels what it holds."""
    if isinstance(place, Site):
        return place
    dataset = index_dataset(
        place, model_classes=classes, require_labels=False, **index_options(reading)
    )
    return replace(Site.of(dataset.name, dataset, seed), reading=reading)


def require_enough(count: int, least: int, finding: str) -> None:
    if count < least:
        raise InputError(f"{finding}, and this needs at least {least}.")


def _shuffle(paths: Sequence[str], name: object, seed: int) -> list[int]:
    """An order that follows from the files' bytes, so that names and labels cannot sway it."""
    if seed < 0:
        raise InputError(f"The seed must not be negative, and is {seed}.")
    require_enough(len(paths), 1, f"{name} has no images")
    rows = np.random.default_rng(seed).permutation(len(paths))[:_MOST_FINGERPRINTS].tolist()
    seen: Counter[bytes] = Counter()
    keys = {}
    for row in rows:
        mark = _fingerprint(paths[row])
        seen[mark] += 1  # copies are drawn independently of each other
        keys[row] = blake2b(b"%b %d %d" % (mark, seen[mark], seed)).digest()
    return sorted(keys, key=keys.__getitem__)


def _fingerprint(path: str) -> bytes:
    """Of a file's size and some of its bytes. Empty if it cannot be read."""
    try:
        with open_bytes(path) as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(max(0, (size - _FINGERPRINT_BYTES) // 2))
            return blake2b(b"%d %b" % (size, file.read(_FINGERPRINT_BYTES))).digest()
    except (OSError, ValueError):
        return b""
