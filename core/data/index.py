"""From a path to the index of the data set there, whatever its layout."""

import io
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from modekit.core.data.classes import ClassMap, doubts_of_labels, map_classes
from modekit.core.data.columns import parse_columns
from modekit.core.data.dataset import DomainDataset, Entry, Problem
from modekit.core.data.folders import Levels, read_folders
from modekit.core.data.groups import grouped, unused_groups, with_patients
from modekit.core.data.leftovers import count_unsupported, leftover_problems
from modekit.core.data.listing import read_any_folders
from modekit.core.data.lists import (
    SplitList,
    apply_lists,
    entries_of_lists,
    find_lists,
    is_list_name,
)
from modekit.core.data.locate import Locator
from modekit.core.data.masks import without_masks
from modekit.core.data.names import name_key
from modekit.core.data.precedence import (
    UnreadFiles,
    are_classes,
    choose_tables,
    coverage_problems,
    with_folders,
)
from modekit.core.data.records import records_of
from modekit.core.data.table import TableReader
from modekit.core.data.tables import Tables, find_tables, join_tables, split_of_table
from modekit.core.data.walk import Folder, walk
from modekit.core.errors import InputError, listing, unknown
from modekit.core.files import StrPath
from modekit.core.images import is_image_name

Layout = Literal["auto", "domains", "classes"]
Data = StrPath | Iterable[Any]  # a folder, a table, a DataFrame or rows
_LEVELS: dict[str, Levels | None] = {"auto": None, "domains": "domains", "classes": "classes"}


@dataclass(frozen=True)
class _Reading:
    """One way to read the data. `files` are the tables or lists that it has dealt with."""

    layout: str
    entries: list[Entry]
    problems: list[Problem] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)


def index_dataset(
    data: Data,
    *,
    layout: Layout = "auto",
    lists: str | None = None,
    group_by: str | None = None,
    columns: str | Mapping[str, str] | None = None,
    classes: str | Mapping[str, str] | None = None,
    encoding: str | None = None,
    model_classes: Collection[str] = (),
    require_labels: bool = True,
) -> DomainDataset:
    """Index a folder, a table, a DataFrame or rows. No image is decoded.

    `layout` says what the top folders are, where that is ambiguous; a model's classes settle it
    too. `lists` is the folder of the split lists, or "none". `group_by` is a regular expression:
    images whose paths give the same match are one group. `columns` names a table's columns, as
    in "path=scan,label=finding", `classes` maps labels to classes, as in "0=sound,1=cracked", and
    `encoding` is that of tables and lists.

    Without `require_labels`, a folder is one domain in any layout, and unlabelled images stay in.
    """
    path = place_of(data)
    _check_arguments(path or Path(), layout, encoding)
    problems: list[Problem] = []
    folders = (
        without_masks(path, list(walk(path, problems)), problems) if path and path.is_dir() else []
    )
    root = Path() if path is None else path if folders else path.parent
    locator = Locator(root, lambda: folders or without_masks(root, list(walk(root, [])), []))
    class_map = ClassMap.parse(classes)
    reader = TableReader(locator, parse_columns(columns), class_map, encoding, require_labels)
    if not folders:
        table = reader.read(path) if path else reader.table(records_of(data))
        entries = join_tables(root, [table], reader.given, alone=True)
        reading = _Reading(f"the table {table.path.name}{table.choices}", entries, table.problems)
    elif not require_labels and any(folder.images for folder in folders):
        class_map = ClassMap({value: name for value, name in class_map.pairs.items() if value})
        images = read_any_folders(folders, root.resolve().name, [*model_classes, *class_map.pairs])
        reading = _Reading("any folders", list(images))
    else:
        reading = _read_tree(root, folders, reader, _LEVELS[layout], lists, model_classes)
    entries, left_out, named = map_classes(
        reading.entries, class_map, model_classes, keep_unlabelled=not require_labels
    )
    problems += [*reading.problems, *left_out]
    if group_by is not None:
        entries = grouped(entries, group_by)
    if require_labels:
        place, labels = str(path or "the table"), {entry.label for entry in entries}
        settled = named | set(map(name_key, model_classes))
        problems += doubts_of_labels(place, labels, settled, class_map)
        if group_by is None and "group" not in reader.given:
            entries = with_patients(root, entries)
            problems += unused_groups(place, entries)
    if path is None:
        entries = [entry._replace(file=str(Path(entry.file).absolute())) for entry in entries]
    return replace(
        DomainDataset.of(root, reading.layout, entries, problems),
        origins=(path, *reading.files) if path else (),
        unsupported=0 if require_labels else count_unsupported(folders),
        class_map=class_map.pairs,
        named=named,
    )


def place_of(data: Data) -> Path | None:
    """None for a table in memory, whose paths start at the working directory."""
    return Path(data) if isinstance(data, str | os.PathLike) else None


def _check_arguments(path: Path, layout: str, encoding: str | None) -> None:
    if layout not in _LEVELS:
        raise unknown("layout", layout, _LEVELS)
    try:
        io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
    except LookupError as error:
        raise InputError(f"--encoding {encoding} is unknown. Try cp1252 or utf-16.") from error
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a folder of images or a CSV table.")
    if not path.is_dir() and is_image_name(path.name):
        raise InputError(f"{path} is one image. Give a folder of images or a CSV table.")


def _read_tree(
    root: Path,
    folders: Sequence[Folder],
    reader: TableReader,
    levels: Levels | None,
    lists: str | None,
    model_classes: Collection[str],
) -> _Reading:
    """By the tables or by the folders, with an account of all that was not used."""
    if levels and reader.given:
        raise InputError("--layout reads the folders, and --columns a table. Give only one.")
    tables = Tables() if levels else find_tables(root, folders, reader)
    by_folders: _Reading | InputError
    try:
        by_folders = _read_folders(root, folders, levels, lists, reader, model_classes)
    except InputError as error:
        by_folders = error
    sound = None
    if isinstance(by_folders, _Reading) and are_classes(by_folders.entries, model_classes):
        sound = by_folders.entries
    reading = _read_tables(root, folders, tables, sound, reader.given)
    for path, fault in tables.errors.items():
        if split_of_table(root, path) if reading else sound is None or reader.given:  # it is needed
            raise fault
    if reading is None and reader.given:
        reasons = list(tables.unused.values())[:5]
        raise InputError(" ".join([f"--columns: no table in {root} can be used.", *reasons]))
    chosen = reading or by_folders
    unused = [
        Problem("unused-table", str(p), f"not used. {why}") for p, why in tables.unused.items()
    ]
    if isinstance(chosen, InputError):
        unused += leftover_problems(root, folders, tables.unused)
        notes = (f"\n{problem.path}: {problem.message}" for problem in unused[:5])
        raise type(chosen)(f"{chosen}{''.join(notes)}") from chosen
    unused += leftover_problems(root, folders, [*chosen.files, *tables.unused])
    if not model_classes:
        guessed = "" if levels or reading else chosen.layout
        doubt = UnreadFiles(folders, tables, chosen.entries, guessed, lists is None)
        unused = list(map(doubt.judge, unused))
    return replace(chosen, problems=[*chosen.problems, *unused])


def _read_tables(
    root: Path,
    folders: Sequence[Folder],
    tables: Tables,
    by_folders: list[Entry] | None,
    given: Mapping[str, str],
) -> _Reading | None:
    """`by_folders` is what the folders give, if that could be right."""
    if not tables.usable:
        return None
    problems = [problem for table in tables.usable for problem in table.problems]
    try:
        alone = tables.standard and len(tables.usable) == 1
        entries = join_tables(root, tables.usable, given, alone)
    except InputError as error:
        if tables.standard or given or by_folders is None:
            raise
        tables.pass_over(str(error), rivals=True)
        return None
    if by_folders and not given:
        entries = choose_tables(tables, entries, by_folders)
    elif by_folders and not tables.standard and not {"label", "domain"} & given.keys():
        entries = with_folders(entries, by_folders)
    if not entries:
        return None
    problems += coverage_problems(root, folders, tables.usable, entries, by_folders or [])
    files = [table.path for table in tables.usable]
    names = listing((file.relative_to(root).as_posix() for file in files), 3)
    layout = f"the table{'s' * (len(files) > 1)} {names}{tables.usable[0].choices}"
    return _Reading(layout, entries, problems, files)


def _read_folders(
    root: Path,
    folders: Sequence[Folder],
    levels: Levels | None,
    lists: str | None,
    reader: TableReader,
    model_classes: Collection[str],
) -> _Reading:
    split_lists = _split_lists(root, folders, lists, reader.encoding)
    files, problems = [found.path for found in split_lists], list[Problem]()
    if not any(folder.images for folder in folders):
        if not split_lists:
            raise _no_images(root, folders[0])
        return _Reading("split lists", entries_of_lists(split_lists), problems, files)
    entries, layout = read_folders(root, folders, levels, model_classes, reader.classes, problems)
    if split_lists:
        entries = apply_lists(root, entries, split_lists, problems)
    if split_lists and any(entry.split for entry in entries):
        layout += " with split lists"
    if lists is not None:  # the user has turned the others down
        files += (root / f.file(name) for f in folders for name in f.others if is_list_name(name))
    return _Reading(layout, entries, problems, files)


def _split_lists(
    root: Path, folders: Sequence[Folder], place: str | None, encoding: str | None
) -> list[SplitList]:
    if place is None:
        return find_lists(root, folders, encoding)
    if place == "none":
        return []
    folder = root / place if (root / place).is_dir() else Path(place)
    found = find_lists(folder, [next(walk(folder, []))], encoding) if folder.is_dir() else []
    if not found:
        raise InputError(f"--lists: {place} is no folder with files like <domain>_train.txt.")
    return found


def _no_images(root: Path, top: Folder) -> InputError:
    if any("idx3-ubyte" in name for name in top.others):
        return InputError(
            f"{root} holds MNIST's idx files. Turn them into a data set with 'modekit make "
            f"colored-mnist --mnist {root}', or with rotated-mnist."
        )
    return InputError(f"{root} holds no images. Expected <domain>/<class>/ or <class>/ folders.")
