"""Where both the folders and a table could give the classes: which do, and what that leaves out."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from modekit.core.data.dataset import Entry, Problem
from modekit.core.data.leftovers import lists_images
from modekit.core.data.names import ALSO_CLASSES, is_container, is_site, name_key, split_in, words
from modekit.core.data.table import Table
from modekit.core.data.tables import Tables
from modekit.core.data.walk import Folder
from modekit.core.errors import listing
from modekit.core.outputs import is_own_file


def are_classes(entries: Sequence[Entry], known: Collection[str]) -> bool:
    """Whether the names of these folders could be those of classes."""
    names = {entry.label for entry in entries}
    doubtful = sum(is_container(name) or is_site(name) for name in names - ALSO_CLASSES)
    familiar = set(map(name_key, names)) <= set(map(name_key, known))
    return familiar or (len(names) > 1 and 2 * doubtful < len(names))


def choose_tables(tables: Tables, by_tables: list[Entry], by_folders: list[Entry]) -> list[Entry]:
    """The tables' entries, or none if they are passed over.

    Where both give the same classes, the folders add their domains and splits.
    """
    in_folders = {entry.file: entry for entry in by_folders}
    shared = [entry for entry in by_tables if entry.file in in_folders]
    pairs = {(in_folders[entry.file].label, name_key(entry.label)) for entry in shared}
    agree = bool(pairs) and len(pairs) == len(dict(pairs)) == len({label for _, label in pairs})
    roles = {role for table in tables.usable for role in table.columns}
    asks = any(p.kind == "unused-column" for table in tables.usable for p in table.problems)
    few, column = 2 * len(shared) < len(by_folders), tables.usable[0].columns["label"]
    reason, rivals = (
        f"It names only {len(shared)} of the {len(by_folders)} images in folders.",
        False,
    )
    if tables.standard:
        plain = len(tables.usable) == 1 and roles == {"path", "label"}
        aside = not pairs and bool(split_in(tables.usable[0].path.stem))  # the test split's labels
        if not (plain and (agree or aside) and few):
            return by_tables
    elif agree and not few:
        adds = ("domain", "split", "group")
        if asks or any(_count(by_tables, role) > _count(by_folders, role) for role in adds):
            return with_folders(by_tables, by_folders)
        reason = "The folders give the same classes."
    elif not few:
        if name_key(column).startswith(("label", "class")) and "+" not in column:
            return by_tables
        reason, rivals = (
            f"The folders give some classes, and its column {column} gives others.",
            True,
        )
    tables.pass_over(f"{reason} To use it, give it as DATA.", rivals=rivals)
    return []


def with_folders(by_tables: list[Entry], by_folders: list[Entry]) -> list[Entry]:
    """With the folders' domains and splits, where the tables have fewer."""
    in_folders = {entry.file: entry for entry in by_folders}
    roles = [r for r in ("domain", "split") if _count(by_folders, r) > _count(by_tables, r)]
    if not roles or any(entry.file not in in_folders for entry in by_tables):
        return by_tables
    return [e._replace(**{r: getattr(in_folders[e.file], r) for r in roles}) for e in by_tables]


def _count(entries: list[Entry], role: str) -> int:
    return len({getattr(entry, role) for entry in entries})


@dataclass(frozen=True)
class UnreadFiles:
    """An unread file stops training if it may give the splits, or other classes than the folders.

    `guessed` is the layout, if the `entries` come from folders and the user has not said so.
    """

    folders: Sequence[Folder]
    tables: Tables
    entries: list[Entry]
    guessed: str
    wants_lists: bool

    def judge(self, unused: Problem) -> Problem:
        path, way_out = Path(unused.path), ""
        if unused.kind != "unused-table" or is_own_file(path):
            return unused
        naming = path not in self.tables.unused and lists_images(path, self.folders)
        if naming and path.suffix.lower() in (".txt", ".lst") and split_in(path.stem):
            if self.wants_lists and not any(entry.split for entry in self.entries):
                way_out = "To go without its split, add --lists none"
        elif self.guessed and (naming or path in self.tables.rivals or self._numbered):
            levels = "domains" if self.guessed.startswith("<domain>") else "classes"
            way_out = f"If the folders give the classes, add --layout {levels}"
        return replace(unused, message=f"{unused.message} {way_out}".strip(), stops=bool(way_out))

    @cached_property
    def _numbered(self) -> bool:
        """Whether the classes are one word with different numbers, as batches are."""
        stems = {words(label) for label in {entry.label for entry in self.entries}}
        return len(stems) == 1 and stems != {()}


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
