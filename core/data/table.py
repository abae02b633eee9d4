"""One table of images, with their labels and perhaps their domains, splits and groups."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from modekit.core.data.columns import (
    Columns,
    choose_columns,
    flag,
    holds_flags,
    is_standard,
    likeness,
)
from modekit.core.data.dataset import Entry, NoLabelsError, Problem
from modekit.core.data.locate import Locator
from modekit.core.data.names import Split, name_key, split_in, split_named
from modekit.core.data.records import Records, read_records
from modekit.core.data.table_doubts import doubts_of_labels, unused_columns
from modekit.core.errors import InputError, listing

_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|[A-Z/0]+!)")
_LIST = re.compile(r"""(\{"choices": ?)?\[\s*(["'].*["']|[\d\s.]+,[\d\s.,]+)\s*\]\}?""")
_NO_CLASS = ("unlabeled", "unlabelled")  # Roboflow's one-hot column


@dataclass(frozen=True)
class Table:
    """`columns` names the column of each role that has one. `left_out` are unlabelled files."""

    path: Path
    columns: dict[str, str]
    entries: list[Entry]
    left_out: list[str]
    problems: list[Problem]

    @property
    def choices(self) -> str:
        """The columns that are not named after their roles."""
        other = [f"{role}={name}" for role, name in self.columns.items() if name_key(name) != role]
        return f" ({', '.join(other)})" if other else ""


@dataclass(frozen=True)
class TableReader:
    """`given` names the column of some roles."""

    locator: Locator
    given: Mapping[str, str]
    encoding: str | None
    require_labels: bool

    def read(self, path: Path) -> Table:
        records = read_records(path, self.encoding, partial(likeness, given=self.given))
        if not records.rows:
            raise InputError(f"{path} has no row with a path and a label.")

        def names_images(column: int) -> bool:
            return self.locator.names_images(path, [cells[column] for _, cells in records.rows])

        columns = choose_columns(records, self.given, names_images, self.require_labels)
        names = {role: records.columns[column] for role, column in columns.roles.items()}
        if columns.one_hot:
            names["label"] = listing((records.columns[i] for i in columns.one_hot), 4).replace(
                ", ", "+"
            )
        table = Table(path, names, [], [], [])
        lines: dict[str, tuple[int, Entry]] = {}
        for line, entry in self._entries(records, columns):
            if self.require_labels and not entry.label:
                lack = "no single label" if columns.one_hot else "no label"
                message = f"{entry.file} has {lack}; left out"
                table.problems.append(Problem("unlabelled", records.where(line), message))
                table.left_out.append(entry.file)
                continue
            first_line, first = lines.setdefault(entry.file, (line, entry))
            if first is entry:
                table.entries.append(entry)
            elif (name_key(first.label), first[2:]) != (name_key(entry.label), entry[2:]):
                raise InputError(
                    f"{records.where(line)}: {entry.file} is also on {records.unit} {first_line}, "
                    "with other values. Keep one of the two."
                )
        if not table.entries:
            raise NoLabelsError(f"{path} has no row with a path and a label.")
        if self.require_labels:
            table.problems.extend(unused_columns(records, columns, self.given))
            table.problems.extend(doubts_of_labels(records, {e.label for e in table.entries}))
        return table

    def _entries(self, records: Records, columns: Columns) -> Iterator[tuple[int, Entry]]:
        table, roles = records.path, columns.roles.items()
        names = [cells[columns.roles["path"]] for _, cells in records.rows]
        find = self.locator.finder(table, names, is_standard(records.columns))
        split_of = _split_reader(records, columns)
        spellings: dict[str, str] = {}
        stem = table.stem
        for line, cells in records.rows:
            row = {role: cells[column] for role, column in roles}
            if columns.one_hot:
                marked = [records.columns[i] for i in columns.one_hot if flag(cells[i])]
                single = len(marked) == 1 and name_key(marked[0]) not in _NO_CLASS
                row["label"] = marked[0] if single else ""
            if not any(row.values()):
                continue
            if fault := _fault(row, self.require_labels, split_of):
                raise InputError(f"{records.where(line)}: {fault}.")
            files = find(row["path"])
            if len(files) > 1:
                raise InputError(
                    f"{records.where(line)}: '{row['path']}' could be {listing(files, 3)}. "
                    "Give whole paths, from the table's folder."
                )
            domain = unicodedata.normalize("NFC", row.get("domain", stem))
            entry = Entry(
                file=files[0],
                label=row.get("label", ""),
                domain=spellings.setdefault(name_key(domain), domain),
                split=split_of(row.get("split", "")),
                group=name_key(row.get("group", "")),
            )
            yield line, entry


def _split_reader(records: Records, columns: Columns) -> Callable[[str], Split]:
    """A column such as fastai's `is_valid` names a split, and marks the rows that are in it."""
    column = columns.roles.get("split")
    marked = Split.NONE if column is None else split_in(records.columns[column])
    if column is None or not marked or not holds_flags(records, column):
        return cache(split_named)
    other = Split.TEST if marked == Split.TRAIN else Split.TRAIN
    return lambda cell: marked if flag(cell) else other


def _fault(
    row: Mapping[str, str], require_labels: bool, split_of: Callable[[str], Split]
) -> str | None:
    for role, value in row.items():
        if value.startswith("#") and _SPREADSHEET_ERROR.fullmatch(value):
            return f"the {role} is {value}, a spreadsheet's error"
    if not row["path"]:
        return "the path is empty"
    if require_labels and not row["label"]:
        return None
    if require_labels and _LIST.fullmatch(row["label"]):
        return f"the label {row['label']:.60} is a list, and an image has one class"
    if row.get("domain") == "":
        return "the domain is empty"
    if row.get("split") and not split_of(row["split"]):
        return f"the split '{row['split']}' is not train, val or test"
    return None
