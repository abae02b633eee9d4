"""From a path to the index of the data set there, whatever its layout."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal

from modekit.core.data.dataset import DomainDataset, Entry, Problem
from modekit.core.data.folders import Levels, read_folders
from modekit.core.data.listing import read_any_folders
from modekit.core.data.lists import SplitList, apply_lists, entries_of_lists, find_lists
from modekit.core.data.table import find_header, read_table
from modekit.core.data.walk import Folder, walk
from modekit.core.errors import InputError, listing, unknown
from modekit.core.files import StrPath
from modekit.core.images import is_image_name

Layout = Literal["auto", "domains", "classes"]
_LEVELS: dict[str, Levels | None] = {"auto": None, "domains": "domains", "classes": "classes"}


def index_dataset(
    data: StrPath,
    *,
    layout: Layout = "auto",
    lists: str | None = None,
    group_by: str | None = None,
    model_classes: Collection[str] = (),
    require_labels: bool = True,
) -> DomainDataset:
    """Index a folder or a CSV table. No image is opened.

    `layout` says what the top folders are, where that is ambiguous; a model's classes settle it
    too. `lists` is the folder of the split lists, or "none". `group_by` is a regular expression:
    images whose paths give the same match are one group.

    Without `require_labels`, a folder is one domain in any layout, and unlabelled images stay in.
    """
    path = Path(data)
    if layout not in _LEVELS:
        raise unknown("layout", layout, _LEVELS)
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a folder of images or a CSV table.")
    if path.is_file() and is_image_name(path.name):
        raise InputError(f"{path} is one image. Give a folder of images or a CSV table.")
    problems: list[Problem] = []
    folders = list(walk(path, problems)) if path.is_dir() else []
    if folders and not require_labels:
        images = read_any_folders(folders, path.resolve().name, model_classes)
        return DomainDataset.of(path, "any folders", images, problems)
    table = path if path.is_file() else _table_in(path, folders[0]) if layout == "auto" else None
    root = table.parent if table else path

    if table:
        entries, found = read_table(table, problems, require_labels), f"the table {table.name}"
    else:
        split_lists = _split_lists(root, folders, lists)
        if any(folder.images for folder in folders):
            entries, found = read_folders(root, folders, _LEVELS[layout], model_classes, problems)
            if split_lists:
                entries = apply_lists(root, entries, split_lists, problems)
            if split_lists and any(entry.split for entry in entries):
                found += " with split lists"
        elif split_lists:
            entries, found = entries_of_lists(split_lists), "split lists"
        else:
            raise _no_images(root, folders[0])
    if group_by is not None:
        entries = _grouped(entries, group_by)
    return DomainDataset.of(root, found, entries, problems)


def _table_in(root: Path, top: Folder) -> Path | None:
    """The table that describes this folder. modekit's own predictions are no such table."""
    tables = []
    for name in top.others:
        if name.lower().endswith((".csv", ".tsv")):
            with (root / name).open(encoding="utf-8-sig", errors="replace") as file:
                head = file.read(2**16)
            header = find_header(head)
            if header and "confidence" not in head.split("\n")[header[0]]:
                tables.append(root / name)
    if len(tables) > 1:
        raise InputError(
            f"{root} has several tables: {listing(tables)}. Give the one to use in the folder's "
            "place, or read the folders with --layout domains or --layout classes."
        )
    return tables[0] if tables else None


def _split_lists(root: Path, folders: Sequence[Folder], place: str | None) -> list[SplitList]:
    if place is None:
        return find_lists(root, folders)
    if place == "none":
        return []
    folder = root / place if (root / place).is_dir() else Path(place)
    found = find_lists(folder, [next(walk(folder, []))]) if folder.is_dir() else []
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


def _grouped(entries: list[Entry], pattern: str) -> list[Entry]:
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise InputError(f"--group-by: '{pattern}' is no regular expression: {error}.") from error
    grouped = [
        entry._replace(group="/".join(match.groups("")) or match[0])
        if (match := expression.search(entry.file))
        else entry
        for entry in entries
    ]
    if all(new is old for new, old in zip(grouped, entries, strict=True)):
        raise InputError(
            f"--group-by: the regular expression '{pattern}' matches no path, "
            f"such as {entries[0].file}."
        )
    return grouped
