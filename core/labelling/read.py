"""Reading the labels that a person gave to some of a site's images."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from math import inf
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from modekit.core.console import log
from modekit.core.data.dataset import name_key
from modekit.core.data.records import read_records
from modekit.core.data.site import Site
from modekit.core.errors import InputError, listing, unknown
from modekit.core.files import StrPath
from modekit.core.images import Frame, stored_range
from modekit.core.loading import decode, file_id
from modekit.core.scores import UNLABELLED, Integers
from modekit.core.spreadsheet import uncell

ID_COLUMN = "image_id"
_ID = re.compile(r"id-([0-9a-f]{16})(?:-([1-9][0-9]{0,5}))?")
_COLUMNS = ("path", "label")
_MOST_GONE = 0.2
_SEEDS_TRIED, _LEAST_ORDERED = 5, 8


def image_id(path: str, place: int) -> str:
    """A file's id, and its place in the draw. The prefix keeps a spreadsheet from reading a number.

    The place shows that `label` drew the image, whatever has arrived at the site since.
    """
    return f"id-{file_id(path):016x}-{place}"


@dataclass(frozen=True)
class Listed:
    """A line of a labels file. `row` is None for an image that is gone from the site.

    `place` counts from 1 in the order of the draw, and is None where `label` did not draw it.
    """

    cells: list[str]
    row: int | None
    label: int
    place: int | None


@dataclass(frozen=True)
class SiteLabels:
    """The site's `rows` that have `labels`. Those that were `drawn` at random come first.

    `skipped` counts the images that were drawn before the last of those, and have no label.
    """

    rows: Integers
    labels: Integers
    drawn: NDArray[np.bool_]
    skipped: int


def read_labels(file: StrPath, site: Site, classes: Sequence[str]) -> SiteLabels:
    lines = read_lines(file, site, classes)[1]
    filled = {
        line.row: line
        for line in sorted(lines, key=lambda line: -(line.place or inf))
        if line.row is not None and line.label != UNLABELLED
    }
    if not filled:
        raise InputError(
            f"{file} has no label yet. Fill it in, or give the file that its page saves, which a "
            "browser puts among the downloads."
        )
    found = sorted(filled.values(), key=lambda line: line.place or inf)
    last = max(line.place or 0 for line in found)
    # A line that was deleted counts as skipped, and one whose image is gone does not.
    settled = {line.place for line in lines if line.row is None or line.row in filled}
    return SiteLabels(
        rows=np.array([line.row for line in found], np.int64),
        labels=np.array([line.label for line in found], np.int64),
        drawn=np.array([line.place is not None for line in found]),
        skipped=len(set(range(1, last)) - settled),
    )


def read_lines(file: StrPath, site: Site, classes: Sequence[str]) -> tuple[list[str], list[Listed]]:
    """The file's columns, and its lines."""
    records = read_records(
        Path(file),
        site.reading.get("encoding"),
        lambda cells: len({*map(name_key, cells)} & {*_COLUMNS}),
    )
    header = [name_key(name) for name in records.columns]
    if any(header.count(name) != 1 for name in _COLUMNS):
        raise InputError(
            f"{file} needs one column path and one column label, as 'modekit label' writes them. "
            f"It has: {listing(records.columns) or 'none'}."
        )
    numbers = {name_key(name): label for label, name in enumerate(classes)} | {"": UNLABELLED}
    finder, lines, given, gone = _Finder(site), list[Listed](), dict[int, int](), list[str]()
    for number, cells in records.rows:
        path, name = (uncell(cells[header.index(column)]) for column in _COLUMNS)
        if not (path or name):
            continue
        try:
            if name_key(name) not in numbers:
                raise unknown("class", name, classes)
            own = cells[header.index(ID_COLUMN)] if ID_COLUMN in header else ""
            row, place = finder.by_id(path, own) if own else (finder.by_path(path), None)
            label = numbers[name_key(name)]
            if row is None:
                gone.append(f"{records.where(number)}: '{path}' is no image of {site.name}")
            elif label != UNLABELLED and given.setdefault(row, label) != label:
                raise InputError(f"{path} is listed twice, with different labels.")
        except InputError as error:
            raise InputError(f"{records.where(number)}: {error}") from None
        lines.append(Listed(cells, row, label, place))
    if len(gone) > _MOST_GONE * len(lines):
        raise InputError(f"{gone[0]}, nor are {len(gone) - 1} more. Is this another site's file?")
    for each in gone:
        log.warning("%s, so its label is left out", each)
    rows = list(dict.fromkeys(line.row for line in lines if line.row is not None))
    if finder.doubtful and not _was_drawn(rows, site):
        raise InputError(
            f"{file} has no column {ID_COLUMN}, and {finder.doubtful} is not there, so it may be "
            f"another site's file. If it is for {site.name}, make its paths relative to that."
        )
    if not any(line.place for line in lines):
        places = _places(rows, site)
        lines = [replace(line, place=places.get(line.row)) for line in lines]
    return records.columns, lines


def _places(rows: list[int], site: Site) -> dict[int | None, int]:
    """For a file that gives none: the rows' places, if the site's order begins with them.

    It passes over images that cannot be read. If the file is still in the order of the draw, it
    also passes over those that are newer than all the listed ones.
    """
    listed, path = set(rows), site.dataset.path
    positions = np.flatnonzero(np.isin(site.order, rows))
    if not listed or len(positions) < len(listed):
        return {}
    first = site.order[: positions[-1] + 1].tolist()
    ordered = site.order[positions].tolist() == rows and len(rows) >= _LEAST_ORDERED
    newest = max(_modified(path(row)) for row in listed) if ordered else inf
    for row in first:
        if row not in listed and _modified(path(row)) <= newest and _is_readable(path(row)):
            return {}
    return {row: place for place, row in enumerate(site.order[positions].tolist(), 1)}


def _modified(path: str) -> float:
    try:
        return Path(path).stat().st_mtime
    except (OSError, ValueError):
        return 0


def _is_readable(path: str) -> bool:
    return not decode([path], Frame((8, 8), "squash", stored_range(path))).failures


class _Finder:
    """Finds the images of a site that may have moved. `doubtful` was matched by name alone."""

    def __init__(self, site: Site) -> None:
        self._site, self._path, self.doubtful = site, site.dataset.path, ""
        self._places = {_plain(entry.file): row for row, entry in enumerate(site.dataset.entries)}

    def by_id(self, path: str, text: str) -> tuple[int | None, int | None]:
        """The image's row, and its place in the draw."""
        if not (parts := _ID.fullmatch(text.lower())):
            raise InputError(f"'{text}' is no {ID_COLUMN}. A class goes into the column label.")
        wanted, row = int(parts[1], 16), self._by_ending(path)
        if row is None or file_id(self._path(row)) != wanted:
            row = self._ids.get(wanted)
        return row, int(parts[2]) if parts[2] else None

    def by_path(self, path: str) -> int | None:
        if (row := self._by_ending(path)) is None:
            return None
        if not _plain(f"/{Path(self._path(row)).absolute()}").endswith(f"/{_plain(path)}"):
            if not (namesake := file_id(path)):
                self.doubtful = path
            elif namesake != file_id(self._path(row)):
                return None
        return row

    @cached_property
    def _ids(self) -> dict[int, int]:
        return {file_id(self._path(row)): row for row in range(len(self._site.dataset))}

    @cached_property
    def _whole_paths(self) -> dict[str, int]:
        return {
            _plain(str(Path(self._path(row)).absolute())): row for row in self._site.order.tolist()
        }

    def _by_ending(self, path: str) -> int | None:
        parts = _plain(path).split("/")
        endings = ("/".join(parts[first:]) for first in range(len(parts)))
        row = next((self._places[ending] for ending in endings if ending in self._places), None)
        return self._whole_paths.get(_plain(path), row)


def _was_drawn(rows: list[int], site: Site) -> bool:
    """Whether `label` draws these rows here. The bytes decide, so no other site would fit."""
    others = (Site.of(site.name, site.dataset, seed) for seed in range(_SEEDS_TRIED))
    for each in chain([site], others):
        drawn = each.order[np.isin(each.order, rows)].tolist()
        first = set(each.order[: len(rows)].tolist()) == set(rows)
        if (first and len(rows) < len(each.order) - 3) or (
            drawn == rows and len(rows) >= _LEAST_ORDERED
        ):
            return True
    return False


def _plain(path: str) -> str:
    # The page saves a byte that is no UTF-8 as U+FFFD, and the file has it as an escape.
    text = re.sub(r"[\ud800-\udfff]|\\udc[0-9a-f]{2}", "\ufffd", path)
    return unicodedata.normalize("NFC", text.replace("\\", "/"))
