"""A sample of a site's images, and what a model makes of it."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path

import numpy as np

from modekit.core.console import Bar, log
from modekit.core.data.dataset import DomainDataset, name_key
from modekit.core.data.index import index_dataset
from modekit.core.data.walk import image_paths
from modekit.core.errors import InputError
from modekit.core.files import StrPath
from modekit.core.loading import Failure, decode_batches
from modekit.core.model import Model
from modekit.core.scores import Floats, Integers
from modekit.core.signature import signatures

MIN_IMAGES = 50
SAMPLE = 500
_MOST_FINGERPRINTS = 20_000
_FINGERPRINT_BYTES = 2048


@dataclass(frozen=True)
class Site:
    """A site's files in a random order, each with the names that may be its class."""

    name: str
    images: int
    paths: list[str]
    names: list[tuple[str, ...]]


@dataclass(frozen=True)
class Observation:
    """A sample of a site's readable images. A label of -1 is unknown."""

    paths: list[str]
    signatures: Floats
    probabilities: Floats
    labels: Integers
    failures: list[Failure]


def open_site(place: StrPath, seed: int) -> Site:
    """Any folder of images, or a CSV table. A folder named after a class labels what it holds."""
    root = Path(place)
    if not root.is_dir():
        return site_of(index_dataset(root), str(root), seed)
    paths = list(image_paths(root, []))
    chosen = [paths[row] for row in _shuffle(paths, root, seed)]
    names = [Path(path).relative_to(root).parts[-2::-1] for path in chosen]
    return Site(str(root), len(paths), chosen, names)


def site_of(dataset: DomainDataset, name: str, seed: int) -> Site:
    paths = [dataset.path(row) for row in range(len(dataset))]
    rows = _shuffle(paths, name, seed)
    names = [(dataset.entries[row].label,) for row in rows]
    return Site(name, len(paths), [paths[row] for row in rows], list(names))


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
        with Path(path).open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(max(0, (size - _FINGERPRINT_BYTES) // 2))
            return blake2b(b"%d %b" % (size, file.read(_FINGERPRINT_BYTES))).digest()
    except (OSError, ValueError):
        return b""


def _require_enough(count: int, finding: str) -> None:
    if count < MIN_IMAGES:
        raise InputError(f"{finding}, and judging a site needs at least {MIN_IMAGES}.")


def observe(model: Model, site: Site) -> Observation:
    known = {name_key(name): label for label, name in enumerate(model.card.classes)}
    paths = site.paths[:SAMPLE]
    readable: list[bool] = []
    failures: list[Failure] = []
    styles, probabilities = [], []
    with Bar(f"Reading {site.name}", len(paths)) as bar:
        for batch in decode_batches(paths, model.card.frame):
            styles.append(signatures(batch.images))
            probabilities.append(model.probabilities(batch.images))
            readable += batch.readable
            failures += batch.failures.values()
            bar.advance(len(batch.paths))
    for failure in failures:
        log.warning("unreadable: %s: %s", failure.path, failure.message)
    rows = np.flatnonzero(readable)
    _require_enough(len(rows), f"{len(rows)} of {len(paths)} images of {site.name} can be read")
    keys = ([name_key(name) for name in site.names[row]] for row in rows)
    labels = [next((known[key] for key in found if key in known), -1) for found in keys]
    return Observation(
        paths=[paths[row] for row in rows],
        signatures=np.concatenate(styles),
        probabilities=np.concatenate(probabilities),
        labels=np.array(labels),
        failures=failures,
    )
