"""A sample of a site's images, and what a model makes of it."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path

import numpy as np

from modekit.core.data.dataset import DomainDataset
from modekit.core.data.index import index_dataset
from modekit.core.errors import InputError
from modekit.core.files import StrPath, open_bytes
from modekit.core.model import Model
from modekit.core.predictions import Predictions, predict_rows
from modekit.core.scores import Floats, Integers
from modekit.core.signature import signatures

MIN_IMAGES = 50
SAMPLE = 500
_MOST_FINGERPRINTS = 20_000
_FINGERPRINT_BYTES = 2048


@dataclass(frozen=True)
class Site:
    """A site's images. `order` has the rows of `dataset` to sample, in a random order."""

    name: str
    dataset: DomainDataset
    order: Integers

    @classmethod
    def of(cls, name: str, dataset: DomainDataset, seed: int) -> "Site":
        paths = [dataset.path(row) for row in range(len(dataset))]
        return cls(name, dataset, np.array(_shuffle(paths, name, seed)))

    @property
    def paths(self) -> list[str]:
        return [self.dataset.path(row) for row in self.order]


@dataclass(frozen=True)
class Observation:
    """A sample of the readable ones among a site's `images`, and a model's answers on it."""

    site: str
    images: int
    paths: list[str]
    signatures: Floats
    predictions: Predictions


def open_site(place: StrPath, classes: Collection[str], seed: int) -> Site:
    """Any folder of images, or a CSV table. A folder named after a class labels what it holds."""
    dataset = index_dataset(place, model_classes=classes, require_labels=False)
    return Site.of(str(Path(place)), dataset, seed)


def _shuffle(paths: Sequence[str], name: object, seed: int) -> list[int]:
    """An order that follows from the files' bytes, so that names and labels cannot sway it."""
    if seed < 0:
        raise InputError(f"The seed must not be negative, and is {seed}.")
    _require_enough(len(paths), f"{name} has {len(paths)} images")
    rows = np.random.default_rng(seed).permutation(len(paths))[:_MOST_FINGERPRINTS].tolist()
    seen: Counter[bytes] = Counter()
    keys = {}
    for row in rows:
        mark = _fingerprint(paths[row])
        seen[mark] += 1  # copies are drawn independently of each other
        keys[row] = blake2b(b"%b %d %d" % (mark, seen[mark], seed)).digest()
    return sorted(keys, key=keys.__getitem__)


def _fingerprint(path: str) -> bytes:
    try:
        with open_bytes(path) as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(max(0, (size - _FINGERPRINT_BYTES) // 2))
            return blake2b(b"%d %b" % (size, file.read(_FINGERPRINT_BYTES))).digest()
    except (OSError, ValueError):
        return b""


def _require_enough(count: int, finding: str) -> None:
    if count < MIN_IMAGES:
        raise InputError(f"{finding}, and judging a site needs at least {MIN_IMAGES}.")


def observe(model: Model, site: Site) -> Observation:
    rows, styles = site.order[:SAMPLE], []
    found = predict_rows(
        model,
        site.dataset,
        rows,
        f"Reading {site.name}",
        keep_probabilities=True,
        inspect=lambda images: styles.append(signatures(images)),
    )
    _require_enough(len(found), f"{len(found)} of {len(rows)} images of {site.name} can be read")
    paths = [site.dataset.path(row) for row in found.rows]
    return Observation(site.name, len(site.dataset), paths, np.concatenate(styles), found)
