"""Knowing a sweep's data set again, so that no table compares runs on different ones."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from modekit.core.console import Bar
from modekit.core.data.dataset import DomainDataset, name_key
from modekit.core.errors import InputError
from modekit.core.files import StrPath, file_stamp, write_bytes
from modekit.core.run import Run
from modekit.train.config.settings import DataSettings, Settings
from modekit.train.data.cache import cache_folder
from modekit.train.data.domains import index_for

_DIGITS = 16


def data_digests(data: StrPath, reading: DataSettings) -> dict[str, str]:
    """For each domain, a digest of its files' bytes with their classes, splits and groups.

    The files' names and places do not count, so a copy of the data set is the same one.
    """
    as_stored = reading.model_copy(update={"group_by": None})  # a variant may have its own
    dataset = index_for(Settings(data=as_stored), data)
    digests = {}
    for domain, name in enumerate(dataset.domain_names):
        rows = np.flatnonzero(dataset.domains == domain).tolist()
        contents = _contents(name, list(map(dataset.path, rows)), cache_folder(as_stored.cache))
        entries = (dataset.entries[row] for row in rows)
        facts = (
            ascii((content, name_key(entry.label), int(entry.split), entry.group))
            for content, entry in zip(contents, entries, strict=True)
        )
        digests[name] = _digest(sorted(facts))
    return digests


def relabelled_since(run: Run, dataset: DomainDataset) -> list[str]:
    """Those of a run's images that are gone from the data set, or have another class."""
    record, now = run.read(Run.SPLIT), {e.file: name_key(e.label) for e in dataset.entries}
    then = (name_key(record["classes"][label]) for label in record["labels"])
    return [
        file for file, label in zip(record["files"], then, strict=True) if now.get(file) != label
    ]


def _contents(name: str, paths: Sequence[str], cache: Path | None) -> list[str]:
    """A digest of each file. They are read again only if one has changed."""
    stored = cache and cache / "contents" / _digest(map(file_stamp, paths))
    if stored and stored.is_file() and len(found := stored.read_text().split()) == len(paths):
        return found
    found = []
    with Bar(f"Reading {name}", len(paths)) as bar:
        for path in paths:
            found.append(_content(path))
            bar.advance()
    if stored:
        with suppress(OSError, InputError):  # training says what is wrong with the cache
            write_bytes(stored, "\n".join(found).encode())
    return found


def _content(path: str) -> str:
    with suppress(OSError, ValueError):
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGITS]
    return "unreadable"


def _digest(lines: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:_DIGITS]
