"""One table of images, with their labels and perhaps their domains, splits and groups."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import compress
from pathlib import Path

from modekit.core.data.classes import ClassMap, is_void
from modekit.core.data.columns import (
    Columns,
    UnrelatedTableError,
    choose_columns,
    flag,
    holds_flags,
    is_standard,
    likeness,
)
from modekit.core.data.dataset import Entry, NoLabelsError, Problem
from modekit.core.data.locate import Locator
from modekit.core.data.names import Split, name_key, split_in, split_named, text_key
from modekit.core.data.records import Records, read_records
from modekit.core.data.table_doubts import blank_labels, unused_columns
from modekit.core.errors import InputError, listing

_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|[A-Z/0]+!)")
_DRAWN_BY_LABEL = ("path", "image_id", "label")
_LIST = re.compile(r"""(\{"choices": ?)?\[\s*(["'].*["']|[\d\s.]+,[\d\s.,]+)\s*\]\}?""")


@dataclass(frozen=True)
class Table:
    """`columns` names the column of each role that has one. `left_out` are unlabelled files.

    A `standard` one has the columns `path` and `label`.
    """

    path: Path
    columns: dict[str, str]
    standard: bool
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
    classes: ClassMap
    encoding: str | None
    require_labels: bool

    def read(self, path: Path) -> Table:
        return self.table(read_records(path, self.encoding, partial(likeness, given=self.given)))

    def table(self, records: Records) -> Table:
        path = records.path
        if not records.rows:
            raise UnrelatedTableError(f"{path} has no row with a path and a label.")

        def names_images(column: int) -> bool:
            return self.locator.names_images(path, [cells[column] for _, cells in records.rows])

        columns = choose_columns(records, self.given, names_images, self.require_labels)
        names = {role: records.columns[column] for role, column in columns.roles.items()}
        if columns.one_hot:
            names["label"] = listing((records.columns[i] for i in columns.one_hot), 4).replace(
                ", ", "+"
            )
        table = Table(path, names, is_standard(records.columns), [], [], [])
        lines: dict[str, tuple[int, Entry]] = {}
        blanks, keeps_blanks = [], not self.require_labels or self.classes.get("")
        for line, entry in self._entries(records, columns):
            unclear = columns.one_hot and ("|" in entry.label or is_void(entry.label))
            if unclear and self.require_labels and self.classes.get(entry.label) is None:
                table.left_out.append(entry.file)
                continue
            if not entry.label and not keeps_blanks:
                blanks += [line] * (Split.TEST not in (entry.split, split_in(path.stem)))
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
        if not any(entry.label or not self.require_labels for entry in table.entries):
            raise NoLabelsError(f"{path} has no row with a path and a label.")
        if self.require_labels:
            table.problems.extend(unused_columns(records, columns, self.given))
            labels = {entry.label for entry in table.entries}
            are_tasks = names["label"] == "choice" or tuple(records.columns) == _DRAWN_BY_LABEL
            table.problems.extend(blank_labels(records, blanks, labels, self.classes, are_tasks))
            if count := len(table.left_out) - len(blanks):
                message = f"{count} rows have several classes, or are test rows with none; left out"
                table.problems.append(Problem("unlabelled", str(path), message))
        return table

    def _entries(self, records: Records, columns: Columns) -> Iterator[tuple[int, Entry]]:
        names = [cells[columns.roles["path"]] for _, cells in records.rows]
        find = self.locator.finder(records.path, names, is_standard(records.columns))
        read = _RowReader(records, columns, self.classes, self.require_labels)
        facts_of = cache(read.facts)  # most rows differ from others only in their paths
        for (line, cells), name in zip(records.rows, names, strict=True):
            own = tuple([cells[column] for column in read.columns])
            if not name and not any(own):
                continue
            try:
                _refuse_spreadsheet_error("path", name)
                if not name:
                    raise InputError("the path is empty")
                facts, files = facts_of(own), find(name)
                if len(files) > 1:
                    raise InputError(
                        f"'{name}' could be {listing(files, 3)}. "
                        "Give whole paths, from the table's folder"
                    )
            except InputError as error:
                raise InputError(f"{records.where(line)}: {error}.") from None
            yield line, Entry(files[0], *facts)


class _RowReader:
    """What a row says of its image, from its cells in `columns`."""

    def __init__(
        self, records: Records, columns: Columns, classes: ClassMap, require_labels: bool
    ) -> None:
        self._map = classes
        self._roles = [role for role in columns.roles if role != "path"]
        self.columns = [*(columns.roles[role] for role in self._roles), *columns.one_hot]
        self._classes = [records.columns[column] for column in columns.one_hot]
        self._split_of, self._require_labels = _split_reader(records, columns), require_labels
        self._sole_domain, self._spellings = records.path.stem, dict[str, str]()

    def facts(self, cells: tuple[str, ...]) -> tuple[str, str, Split, str]:
        """The label, the domain, the split and the group."""
        row = dict(zip(self._roles, cells, strict=False))
        for role, value in row.items():
            _refuse_spreadsheet_error(role, value)
        marked = list(compress(self._classes, map(flag, cells[len(row) :])))
        label, split = (
            "|".join(marked) or row.get("label", ""),
            self._split_of(row.get("split", "")),
        )
        if self._require_labels and _LIST.fullmatch(label) and self._map.get(label) is None:
            raise InputError(
                f"the label {label:.60} is a list, and an image has one class. To leave such rows "
                f"out, add {self._map.option({'*[*': ''})} "
            )
        if self._require_labels and not label and not self._map.get(""):  # the row is left out
            return "", "", split, ""
        if row.get("domain") == "":
            raise InputError("the domain is empty")
        if row.get("split") and not split:
            raise InputError(f"the split '{row['split']}' is not train, val or test")
        domain = unicodedata.normalize("NFC", row.get("domain", self._sole_domain))
        domain = self._spellings.setdefault(name_key(domain), domain)
        return label, domain, split, text_key(row.get("group", ""))


def _split_reader(records: Records, columns: Columns) -> Callable[[str], Split]:
    """A column such as fastai's `is_valid` names a split, and marks the rows that are in it."""
    column = columns.roles.get("split")
    marked = Split.NONE if column is None else split_in(records.columns[column])
    if column is None or not marked or not holds_flags(records, column):
        return split_named
    other = Split.TEST if marked == Split.TRAIN else Split.TRAIN
    return lambda cell: marked if flag(cell) else other


def _refuse_spreadsheet_error(role: str, value: str) -> None:
    if _SPREADSHEET_ERROR.fullmatch(value):
        raise InputError(f"the {role} is {value}, a spreadsheet's error")
