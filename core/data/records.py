"""A table in any file format, as named columns and rows of text."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from operator import eq
from pathlib import Path
from typing import Any

from modekit.core.data import parquet, workbook
from modekit.core.data.names import name_key
from modekit.core.errors import InputError, listing
from modekit.core.files import read_text

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
ENCODING_REMEDY = ", or name its encoding, as in --encoding cp1252 (Excel's plain CSV) or utf-16"
_DELIMITERS = ",;\t|"
_LINES_BEFORE_HEADER = 20
_ROW = ("path", "label", "domain", "split", "group")

Row = tuple[int, list[str]]
Likeness = Callable[[list[str]], int]


@dataclass(frozen=True)
class Records:
    """Each row has its number, counted in `unit`s, and a cell for every column."""

    path: Path
    columns: list[str]
    rows: list[Row]
    unit: str = "line"

    def where(self, number: int) -> str:
        return f"{self.path}, {self.unit} {number}"

    def values(self, column: int) -> set[str]:
        return {cells[column] for _, cells in self.rows}


def read_records(path: Path, encoding: str | None, likeness: Likeness) -> Records:
    """`likeness` says how much a line's cells look like the header."""
    suffix = path.suffix.lower()
    if suffix in workbook.SUFFIXES:
        return _from_workbook(path, likeness)
    if suffix == parquet.SUFFIX:
        return _from_objects(path, enumerate(parquet.read_parquet(path), 1), "row")
    text = read_text(path, encoding, ENCODING_REMEDY)
    if suffix not in JSON_SUFFIXES:
        return _from_csv(path, text, likeness)
    if text.lstrip().startswith("["):
        return _from_objects(path, enumerate(_parse(text, path), 1), "item")
    lines = ((n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip())
    return _from_objects(path, ((n, _parse(line, path, n)) for n, line in lines), "line")


def records_of(rows: Any) -> Records:
    """From a DataFrame, or from rows: mappings, or tuples in the order of `_ROW`."""
    if hasattr(rows, "columns"):
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    if not isinstance(rows, Iterable) or isinstance(rows, Mapping | bytes):
        raise InputError(f"Give a folder, a table, a DataFrame or rows, not {rows!r:.60}.")
    named = (dict(zip(_ROW, r, strict=False)) if isinstance(r, tuple | list) else r for r in rows)
    return _from_objects(Path("data"), enumerate(named), "row")


def find_header(text: str, likeness: Likeness) -> tuple[int, str, list[str]]:
    """The line that names the columns, its delimiter and its cells. Titles may come before it."""

    def rank(candidate: tuple[int, str, list[str]]) -> tuple[int, ...]:
        filled = sum(map(bool, candidate[2]))
        return likeness(candidate[2]), min(filled, 2), -candidate[0], filled

    candidates = [
        (number, delimiter, [cell.strip().strip('"') for cell in line.split(delimiter)])
        for number, line in enumerate(islice(io.StringIO(text), _LINES_BEFORE_HEADER))
        for delimiter in _DELIMITERS
    ]
    return max(candidates, key=rank, default=(0, ",", []))


def _from_csv(path: Path, text: str, likeness: Likeness) -> Records:
    skipped, delimiter, _ = find_header(text, likeness)
    lines = islice(io.StringIO(text), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return _from_cells(path, ((skipped + reader.line_num, raw) for raw in reader), delimiter)
    except csv.Error as error:
        raise InputError(f"{path}, line {skipped + reader.line_num}: {error}.") from error


def _from_workbook(path: Path, likeness: Likeness) -> Records:
    """From the sheet whose header is most like one."""
    sheets = {}
    for name, values in workbook.read_sheets(path).items():
        rows = [(n, row) for n, raw in enumerate(values, 1) if any(row := list(map(_cell, raw)))]
        starts = (cells for _, cells in rows[:_LINES_BEFORE_HEADER])
        if ranks := [(likeness(cells), min(sum(map(bool, cells)), 2)) for cells in starts]:
            sheets[name] = max(ranks), rows[ranks.index(max(ranks)) :]
    rank, rows = max(sheets.values(), key=lambda sheet: sheet[0], default=(None, []))
    if len(rivals := [name for name in sheets if sheets[name][0] == rank]) > 1:
        raise InputError(
            f"{path} has several sheets that may hold the labels: {listing(rivals)}. "
            "Join them, or hide all but one."
        )
    return replace(_from_cells(path, iter(rows), ""), unit="row")


def _from_cells(path: Path, lines: Iterator[Row], delimiter: str) -> Records:
    """The first of the `lines` is the header."""
    table = Records(path, [cell.strip() for cell in next(lines, (0, []))[1]], [])
    width, header = len(table.columns), [name_key(name) for name in table.columns]
    for line, raw in lines:
        cells = [cell.strip() for cell in raw]
        if any(cells[width:]):
            raise InputError(
                f"{table.where(line)}: more cells than columns. "
                f"Put quotes around a value that holds {delimiter!r}."
            )
        cells += [""] * (width - len(cells))
        if any(cells) and not all(map(eq, map(str.casefold, cells), header)):
            table.rows.append((line, cells))
    return table


def _parse(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {first_line + error.lineno - 1}: {error.msg}. "
            "Expected a JSON object on each line, or a list of them."
        ) from error


def _from_objects(path: Path, objects: Iterable[tuple[int, Any]], unit: str) -> Records:
    rows = []
    for number, fields in objects:
        if not isinstance(fields, dict):
            raise InputError(f"{path}, {unit} {number}: expected an object with named fields.")
        rows.append((number, _flattened_task(fields)))
    columns = list(dict.fromkeys(key for _, fields in rows for key in fields))
    cells = [(number, [_cell(fields.get(key)) for key in columns]) for number, fields in rows]
    return Records(path, list(map(str, columns)), cells, unit)


def _flattened_task(fields: dict[str, Any]) -> dict[str, Any]:
    """Label Studio's full export nests the image under `data`, and the class in `annotations`."""
    if not (isinstance(fields.get("data"), dict) and "annotations" in fields):
        return fields
    return fields["data"] | {"choice": sorted(set(_choices(fields["annotations"])))}


def _choices(node: object) -> Iterator[str]:
    if isinstance(node, dict) and not node.get("was_cancelled"):
        yield from map(str, node.get("choices", []))
        yield from _choices([node.get("result"), node.get("value")])
    elif isinstance(node, list):
        for child in node:
            yield from _choices(child)


def _cell(value: object) -> str:
    if isinstance(value, list) and len(value) < 2:
        return _cell(value[0]) if value else ""
    if isinstance(value, list | dict):
        return json.dumps(value, default=str)
    if isinstance(value, float) and value.is_integer():  # pandas, once a column has a gap
        return str(int(value))
    return "" if value is None or value != value else str(value).strip()
