"""Knowing a data set again, so that no sweep or search compares runs on different ones."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from modekit.core.console import Bar
from modekit.core.data.dataset import DomainDataset
from modekit.core.data.names import text_key
from modekit.core.errors import InputError
from modekit.core.files import file_stamp, write_bytes
from modekit.core.loading import file_id


def data_digests(dataset: DomainDataset, cache: Path | None) -> dict[str, str]:
    """For each domain, a digest of its files' ids with their classes, splits and groups.

    The files' names and places do not count, so a copy of the data set is the same one.
    """
    digests = {}
    for domain, name in enumerate(dataset.domain_names):
        rows = np.flatnonzero(dataset.domains == domain).tolist()
        contents = _contents(name, list(map(dataset.path, rows)), cache)
        entries = (dataset.entries[row] for row in rows)
        facts = (
            ascii((content, text_key(entry.label), int(entry.split), entry.group))
            for content, entry in zip(contents, entries, strict=True)
        )
        digests[name] = _digest(sorted(facts))
    return digests


def _contents(name: str, paths: Sequence[str], cache: Path | None) -> list[str]:
    """A digest of each file. They are read again only if one has changed."""
    stored = cache and cache / "contents" / _digest(map(file_stamp, paths))
    if stored and stored.is_file() and len(found := stored.read_text().split()) == len(paths):
        return found
    found = []
    with Bar(f"Reading {name}", len(paths)) as bar:
        for path in paths:
            found.append(f"{own:016x}" if (own := file_id(path)) else "unreadable")
            bar.advance()
    if stored:
        with suppress(OSError, InputError):  # training says what is wrong with the cache
            write_bytes(stored, "\n".join(found).encode())
    return found


def _digest(lines: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]
