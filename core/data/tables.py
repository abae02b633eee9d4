"""The tables that lie in a folder: which of them describe it, and how they join."""

import posixpath
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from modekit.core.data import parquet, workbook
from modekit.core.data.columns import (
    UnclearColumnsError,
    UnrelatedTableError,
    is_standard,
    likeness,
)
from modekit.core.data.dataset import Entry, NoLabelsError
from modekit.core.data.names import Split, is_container, name_key, split_in, split_named, words
from modekit.core.data.records import JSON_SUFFIXES, find_header
from modekit.core.data.table import Table, TableReader
from modekit.core.data.walk import Folder
from modekit.core.errors import InputError, listing
from modekit.core.outputs import is_own_file

_TEXT_SUFFIXES = (".csv", ".tsv")
_SUFFIXES = (*_TEXT_SUFFIXES, *JSON_SUFFIXES, parquet.SUFFIX, *workbook.SUFFIXES)
_MOST_OF_A_KIND = 200  # more are notes on single images


@dataclass
class Tables:
    """`unused` has the reason for each table passed over, and `errors` what the user can fix.

    A `standard` table lies at the top, and has the columns `path` and `label`. The `rivals` were
    passed over, but may be what gives the classes.
    """

    usable: list[Table] = field(default_factory=list)
    unused: dict[Path, str] = field(default_factory=dict)
    errors: dict[Path, InputError] = field(default_factory=dict)
    rivals: set[Path] = field(default_factory=set)
    standard: bool = False

    def pass_over(self, reason: str, keep: Sequence[Table] = (), rivals: bool = False) -> None:
        self.rivals |= {table.path for table in self.usable if rivals}
        kept = {table.path for table in keep}
        self.unused |= {table.path: reason for table in self.usable if table.path not in kept}
        self.usable = list(keep)


def find_tables(root: Path, folders: Sequence[Folder], reader: TableReader) -> Tables:
    found, standard = Tables(), []
    for path in _candidates(root, folders):
        if is_own_file(path):
            found.unused[path] = "It looks like modekit's predictions. If not, give it as DATA."
            continue
        if _is_workbook(path) and (texts := [t for t in found.usable if not _is_workbook(t.path)]):
            found.unused[path] = f"{texts[0].path.name} is read. To use this, give it as DATA."
            continue
        if "submission" in words(path.stem):
            found.unused[path] = "A sample submission holds no true labels."
            continue
        describes = path.parent == root and _has_standard_header(path, reader.encoding)
        try:
            found.usable.append(reader.read(path))
            describes |= path.parent == root and _is_workbook(path) and found.usable[-1].standard
            standard += found.usable[-1:] * describes
        except InputError as error:
            found.unused[path] = str(error)
            if describes and not isinstance(error, NoLabelsError):
                raise
            if _may_hold_labels(error, split_of_table(root, path)):
                found.errors[path] = error
                found.rivals.add(path)
    found.standard = bool(standard)
    splits = {table.path: split_of_table(root, table.path) for table in found.usable}
    if len(standard) == 1 and not splits[standard[0].path]:
        found.pass_over(f"{standard[0].path.name} describes the folder.", standard)
        found.errors.clear()
    elif len(set(splits.values()) - {Split.NONE}) > 1:
        kept = [table for table in found.usable if splits[table.path] or _place(root, table.path)]
        found.pass_over("It lies beside the tables of the splits.", kept)
    return found


def _candidates(root: Path, folders: Sequence[Folder]) -> list[Path]:
    files = [f.file(name) for f in folders for name in f.others if name.lower().endswith(_SUFFIXES)]
    counts = Counter(file.rpartition(".")[2] for file in files)
    many = tuple(kind for kind, n in counts.items() if n > _MOST_OF_A_KIND and kind != "parquet")
    paths = (root / file for file in files if "/" not in file or not file.endswith(many))
    tables = (p for p in paths if p.is_file() and (p.suffix.lower() != ".json" or _is_list(p)))
    return sorted(tables, key=_is_workbook)  # a CSV file may have been saved from one


def _is_workbook(path: Path) -> bool:
    return path.suffix.lower() in workbook.SUFFIXES


def _start(path: Path, encoding: str | None) -> str:
    with (
        suppress(OSError, UnicodeError),
        path.open(encoding=encoding or "utf-8", errors="replace") as file,
    ):
        return file.read(2**16).removeprefix("\ufeff")
    return ""


def _is_list(path: Path) -> bool:
    return "".join(_start(path, None).split()).startswith("[{")


def _has_standard_header(path: Path, encoding: str | None) -> bool:
    if path.suffix.lower() not in _TEXT_SUFFIXES:
        return False
    *_, cells = find_header(_start(path, encoding), partial(likeness, given={}))
    return is_standard(cells)


def _may_hold_labels(error: InputError, split: Split) -> bool:
    if isinstance(error, UnclearColumnsError):
        return split != Split.TEST  # a competition keeps those labels to itself
    return not isinstance(error, NoLabelsError | UnrelatedTableError)


def join_tables(
    root: Path, tables: Sequence[Table], given: Collection[str], alone: bool = False
) -> list[Entry]:
    """What no column gives is taken from the names of the tables and of the folders.

    A table that stands `alone` is the whole data set, even if it is called `test.csv`.
    `given` are the roles that the user has settled.
    """
    places = {table.path: _place(root, table.path) for table in tables}
    wrapper = posixpath.commonpath(list(places.values()))
    domains = {path: place.removeprefix(wrapper).lstrip("/") for path, place in places.items()}
    entries: list[Entry] = []
    rivals: Counter[tuple[Path, Split]] = Counter()
    for table in tables:
        own, split = table.entries, Split.NONE if alone else split_of_table(root, table.path)
        rivals[table.path.parent, split] += table.path.suffix != parquet.SUFFIX  # those are shards
        if "domain" not in table.columns and not alone:
            domain = domains[table.path] or root.resolve().name
            own = [entry._replace(domain=domain) for entry in own]
        if "split" not in table.columns and split:
            own = [entry._replace(split=split) for entry in own]
        elif "split" not in table.columns and "split" not in given:
            own = _split_by_folders(own)
        entries += own
    overlap = len(tables) > 1 and len({entry.file for entry in entries}) < len(entries)
    if overlap or max(rivals.values()) > 1:
        raise InputError(
            f"{root} has several tables{' that name the same images' * overlap}: "
            f"{listing(places)}. Give the one to use in the folder's place, or read the folders "
            "with --layout domains or --layout classes."
        )
    return entries


def split_of_table(root: Path, table: Path) -> Split:
    homes = table.parent.relative_to(root).parts
    return next(filter(None, map(split_in, (table.stem, *reversed(homes)))), Split.NONE)


def _place(root: Path, table: Path) -> str:
    """Those folders above a table that may name a domain."""
    homes = table.parent.relative_to(root).parts
    return "/".join(name for name in homes if not is_container(name) and not split_in(name))


def _split_of(folders: Sequence[str]) -> Split:
    return next(filter(None, map(split_named, reversed(folders))), Split.NONE)


def _split_by_folders(entries: list[Entry]) -> list[Entry]:
    homes = [(entry.file.rpartition("/")[0], entry.label) for entry in entries]
    splits = {
        (home, label): _split_of([p for p in home.split("/") if name_key(p) != name_key(label)])
        for home, label in set(homes)
    }
    if len(set(splits.values()) - {Split.NONE}) < 2:
        return entries
    return [entry._replace(split=splits[home]) for entry, home in zip(entries, homes, strict=True)]
