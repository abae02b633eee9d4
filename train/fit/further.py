"""`--add`: further labelled images beside a parent's data, as one data set."""

import os
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import cast

from modekit.core.console import log
from modekit.core.data.dataset import DomainDataset, Entry, Problem, name_key
from modekit.core.data.index import Data, index_dataset, place_of
from modekit.core.data.names import domain_key
from modekit.core.errors import InputError, listing
from modekit.core.run import open_run
from modekit.train.config.settings import Settings
from modekit.train.data.dataset import READING, Dataset
from modekit.train.runs.load import stored_settings


def with_further(data: Data | None, further: Data, settings: Settings) -> Dataset:
    """The parent's data is read as the parent read it, and the `further` data by the `settings`.

    An image that is in both takes its new label.
    """
    if not settings.init:
        raise InputError("--add needs --init, the run to whose data it adds.")
    old, classes = (
        _parents_data(settings.init, data, settings),
        open_run(settings.init).card().classes,
    )
    entries, problems = {entry.file: entry for entry in _absolute(old)}, list[Problem]()
    target = None if settings.target is None else domain_key(settings.target)
    several = isinstance(further, list | tuple) and all(map(place_of, further))
    for each in cast(Sequence[Data], further if several else [further]):
        index = index_dataset(
            each, model_classes=classes, **settings.data.model_dump(include=READING)
        )
        own = list(_by_site(index, classes))
        known = [entries[entry.file] for entry in own if entry.file in entries]
        if target in {domain_key(entry.domain) for entry in [*own, *known]}:
            raise InputError(
                f"{index.name} has images of the target, {settings.target}. Leave out --target to "
                "learn from them."
            )
        relabelled = 0
        for entry in own:
            before = entries.get(entry.file, entry)
            relabelled += name_key(before.label) != name_key(entry.label)
            entries[entry.file] = before._replace(label=entry.label)
        log.info(
            "Adding %s: %d new images of %s%s",
            *(index.name, len(own) - len(known), listing(dict.fromkeys(e.domain for e in own))),
            f", and other labels for {relabelled} known ones" if relabelled else "",
        )
        problems += index.problems
    layout = f"{old.layout}, and what was added"
    return Dataset(DomainDataset.of(Path(), layout, entries.values(), problems), settings.data)


def _parents_data(init: str, data: Data | None, settings: Settings) -> DomainDataset:
    """All of `data`, or else the parent's sources: a domain that it held out stays out."""
    parent = open_run(init)
    place = parent.manifest().data
    if data is None and not Path(place).exists():
        raise InputError(f"The data of {init}, {place}, is gone. Give its new place as DATA.")
    index = Dataset(place if data is None else data, stored_settings(parent).data).index
    if data is not None:
        return index
    named = [*parent.split().domain_names, *(settings.sources or ()), settings.target or ""]
    if gone := [name for name in parent.split().domain_names if name not in index.domain_names]:
        raise InputError(f"{place} no longer has {listing(gone)}. Give the data to keep as DATA.")
    wanted = set(map(domain_key, named))
    return index.only([name for name in index.domain_names if domain_key(name) in wanted])


def _absolute(index: DomainDataset) -> Iterator[Entry]:
    """A link to an image keeps its name, while links to its folders are followed."""
    resolved = cache(Path.resolve)
    for entry in index.entries:
        path = index.root / entry.file
        yield entry._replace(file=str(resolved(path.parent) / path.name))


def _by_site(index: DomainDataset, classes: Sequence[str]) -> Iterator[Entry]:
    """A table without domains, as from `label`, is of the site in whose folder its images lie."""
    entries, table = list(_absolute(index)), Path(index.name)
    if not table.is_file() or index.domain_names != (table.stem,):
        return iter(entries)
    folder = Path(os.path.commonpath([Path(entry.file).parent for entry in entries]))
    if name_key(folder.name) in map(name_key, [*classes, *index.classes]):
        folder = folder.parent
    return (entry._replace(domain=folder.name or table.stem) for entry in entries)
