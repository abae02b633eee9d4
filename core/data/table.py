"""A data set as a CSV table, with the columns path, label and perhaps domain, split and group."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from modekit.core.data.dataset import SPLIT_NAMES, Entry, Problem, Split, name_key
from modekit.core.errors import InputError, listing
from modekit.core.files import read_text

_COLUMNS = ("path", "label", "domain", "split", "group")
_DELIMITERS = ",;\t|"
_LINES_BEFORE_HEADER = 20
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|[A-Z/0]+!)")


def find_header(text: str) -> tuple[int, str] | None:
    """The line that names the columns, and the delimiter that it uses."""
    for number, line in enumerate(islice(io.StringIO(text), _LINES_BEFORE_HEADER)):
        for delimiter in _DELIMITERS:
            cells = {name_key(cell).strip('"') for cell in line.split(delimiter)}
            if {"path", "label"} <= cells:
                return number, delimiter
    return None


def read_table(table: Path, problems: list[Problem], require_labels: bool = True) -> list[Entry]:
    """The table's images. Relative paths start at the table's folder."""
    entries: dict[str, tuple[int, Entry]] = {}
    spellings: dict[str, str] = {}
    for line, row in _rows(table):
        where = f"{table}, line {line}"
        for column, value in row.items():
            if _SPREADSHEET_ERROR.fullmatch(value):
                raise InputError(f"{where}: the {column} is {value}, a spreadsheet's error.")
        if not row["path"]:
            raise InputError(f"{where}: the path is empty.")
        if require_labels and not row["label"]:
            problems.append(Problem("unlabelled", where, f"{row['path']} has no label; left out"))
            continue
        if row.get("domain") == "":
            raise InputError(f"{where}: the domain is empty.")
        split = name_key(row.get("split", ""))
        if split and split not in SPLIT_NAMES:
            raise InputError(f"{where}: the split '{row['split']}' is not train, val or test.")
        domain = unicodedata.normalize("NFC", row.get("domain", table.stem))
        entry = Entry(
            file=row["path"].replace("\\", "/").removeprefix("./"),
            label=row["label"],
            domain=spellings.setdefault(name_key(domain), domain),
            split=SPLIT_NAMES.get(split, Split.NONE),
            group=name_key(row.get("group", "")),
        )
        first_line, first = entries.setdefault(entry.file, (line, entry))
        if (name_key(first.label), first[2:]) != (name_key(entry.label), entry[2:]):
            raise InputError(
                f"{where}: {entry.file} is also on line {first_line}, with other values. "
                "Keep one of the two."
            )
    if not entries:
        raise InputError(f"{table} has no row with a path and a label.")
    return [entry for _, entry in entries.values()]


def _rows(table: Path) -> Iterator[tuple[int, dict[str, str]]]:
    text = read_text(table)
    header = find_header(text)
    if header is None:
        raise InputError(
            f"{table} has no header with the columns path and label "
            f"in its first {_LINES_BEFORE_HEADER} lines."
        )
    skipped, delimiter = header
    lines = islice(io.StringIO(text), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        names = [name_key(cell) for cell in next(reader)]
        if doubled := [name for name in _COLUMNS if names.count(name) > 1]:
            raise InputError(f"{table} has the column {listing(doubled)} twice. Keep one.")
        columns = {name: names.index(name) for name in _COLUMNS if name in names}
        for raw in reader:
            line, cells = skipped + reader.line_num, [cell.strip() for cell in raw]
            if any(cells[len(names) :]):
                raise InputError(
                    f"{table}, line {line}: more cells than columns. "
                    f"Put quotes around a value that holds {delimiter!r}."
                )
            cells += [""] * (len(names) - len(cells))
            row = {name: cells[column] for name, column in columns.items()}
            repeats_header = all(name_key(cell) == name for name, cell in row.items())
            if any(row.values()) and not repeats_header:
                yield line, row
    except csv.Error as error:
        raise InputError(f"{table}, line {skipped + reader.line_num}: {error}.") from error
