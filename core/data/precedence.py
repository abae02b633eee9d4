"""Where both the folders and a table could give the classes: which do, and what that leaves out."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from modekit.core.data.dataset import Entry, Problem
from modekit.core.data.names import is_container, is_site, name_key, split_in
from modekit.core.data.table import Table
from modekit.core.data.tables import Tables
from modekit.core.data.walk import Folder
from modekit.core.errors import listing


def are_classes(entries: Sequence[Entry], known: Collection[str]) -> bool:
    """Whether the names of these folders could be those of classes."""
    names = {entry.label for entry in entries}
    doubtful = sum(is_container(name) or is_site(name) for name in names)
    familiar = set(map(name_key, names)) <= set(map(name_key, known))
    return familiar or (len(names) > 1 and 2 * doubtful < len(names))


def why_folders_win(tables: Tables, by_tables: list[Entry], by_folders: list[Entry]) -> str | None:
    """The reason to pass the tables over, if there is one."""
    in_folders = {entry.file: entry.label for entry in by_folders}
    pairs = {(in_folders[e.file], name_key(e.label)) for e in by_tables if e.file in in_folders}
    agree = bool(pairs) and len(pairs) == len(dict(pairs)) == len({label for _, label in pairs})
    roles = {role for table in tables.usable for role in table.columns}
    named = sum(entry.file in in_folders for entry in by_tables)
    few = f"It names only {named} of the {len(by_folders)} images in class folders."
    if tables.standard:
        plain = len(tables.usable) == 1 and roles == {"path", "label"}
        aside = not pairs and bool(split_in(tables.usable[0].path.stem))  # the test split's labels
        return few if plain and (agree or aside) and 2 * named < len(by_folders) else None
    if 2 * named < len(by_folders):
        return few
    if agree:
        keeps_domains = _count(by_tables, "domain") >= _count(by_folders, "domain")
        adds = any(
            _count(by_tables, role) > _count(by_folders, role) for role in ("domain", "split")
        )
        return None if keeps_domains and adds else "The folders give the same classes."
    column = tables.usable[0].columns["label"]
    if name_key(column).startswith(("label", "class")) and "+" not in column:
        return None
    return f"The folders give the classes, and its column {column} gives others."


def _count(entries: list[Entry], role: str) -> int:
    return len({getattr(entry, role) for entry in entries})


def coverage_problems(
    root: Path,
    folders: Sequence[Folder],
    tables: Sequence[Table],
    by_tables: list[Entry],
    by_folders: list[Entry],
) -> Iterator[Problem]:
    """The images that the tables do not name, and those that they label against their folders."""
    names = listing((table.path.relative_to(root) for table in tables), 3)
    labels = {entry.file: name_key(entry.label) for entry in by_tables}
    named = {*labels, *(file for table in tables for file in table.left_out)}
    inside = f"{root.absolute()}/"
    named |= {file.removeprefix(inside) for file in named if file.startswith(inside)}
    unlisted: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for folder in folders:
        if files := [file for file in map(folder.file, folder.images) if file not in named]:
            unlisted[folder.parts[:1]] += files
    for top, files in unlisted.items():
        message = f"{len(files)} images are not in {names}; left out: {listing(files, 3)}"
        yield Problem("unlisted", str(root.joinpath(*top)), message)
    classes = set(labels.values())
    if against := [
        entry.file
        for entry in by_folders
        if (key := name_key(entry.label)) in classes and labels.get(entry.file, key) != key
    ]:
        message = (
            f"{len(against)} images lie in the folder of another class; the table's labels are "
            f"used: {listing(against, 3)}"
        )
        yield Problem("label-conflict", str(tables[0].path), message)
