"""Reading the labels that a person gave to some of a site's images."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from modekit.core.console import log
from modekit.core.data.dataset import name_key
from modekit.core.data.records import read_records
from modekit.core.data.site import Site
from modekit.core.errors import InputError, listing, unknown
from modekit.core.files import StrPath
from modekit.core.loading import file_id
from modekit.core.scores import UNLABELLED, Integers
from modekit.core.spreadsheet import uncell

ID_COLUMN = "image_id"
ID_PREFIX = "id-"  # or a spreadsheet would take some ids for numbers
_COLUMNS = ("path", "label")
_MOST_GONE = 0.2
_SEEDS_TRIED, _LEAST_ORDERED = 5, 8


@dataclass(frozen=True)
class SiteLabels:
    """The site's `rows` that the file lists, and their `labels`. An empty cell is `UNLABELLED`."""

    rows: Integers
    labels: Integers

    @property
    def filled(self) -> "SiteLabels":
        given = self.labels != UNLABELLED
        return SiteLabels(self.rows[given], self.labels[given])


def read_labels(file: StrPath, site: Site, classes: Sequence[str]) -> SiteLabels:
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
    finder, found, gone = _Finder(site), dict[int, int](), list[str]()
    for line, cells in records.rows:
        path, name = (uncell(cells[header.index(column)]) for column in _COLUMNS)
        if not (path or name):
            continue
        try:
            if name_key(name) not in numbers:
                raise unknown("class", name, classes)
            own = cells[header.index(ID_COLUMN)] if ID_COLUMN in header else ""
            row = finder.by_id(path, own) if own else finder.by_path(path)
            label = numbers[name_key(name)]
            if row is None:
                gone.append(f"{records.where(line)}: '{path}' is no image of {site.name}")
            elif found.setdefault(row, label) != label:
                raise InputError(f"{path} is listed twice, with different labels.")
        except InputError as error:
            raise InputError(f"{records.where(line)}: {error}") from None
    if len(gone) > _MOST_GONE * (len(gone) + len(found)):
        raise InputError(f"{gone[0]}, nor are {len(gone) - 1} more. Is this another site's file?")
    for each in gone:
        log.warning("%s, so its label is left out", each)
    if finder.doubtful and not _was_drawn(list(found), site):
        raise InputError(
            f"{file} has no column {ID_COLUMN}, and {finder.doubtful} is not there, so it may be "
            f"another site's file. If it is for {site.name}, make its paths relative to that."
        )
    labels = SiteLabels(np.array(list(found), np.int64), np.array(list(found.values()), np.int64))
    if not len(labels.filled.rows):
        raise InputError(
            f"{file} has no label yet. Fill it in, or give the file that its page saves, which a "
            "browser puts among the downloads."
        )
    return labels


class _Finder:
    """Finds the images of a site that may have moved. `doubtful` was matched by name alone."""

    def __init__(self, site: Site) -> None:
        self._site, self._path, self.doubtful = site, site.dataset.path, ""
        self._places = {_plain(entry.file): row for row, entry in enumerate(site.dataset.entries)}

    def by_id(self, path: str, text: str) -> int | None:
        if not re.fullmatch(ID_PREFIX + "[0-9a-f]{16}", text := text.lower()):
            raise InputError(f"'{text}' is no {ID_COLUMN}. A class goes into the column label.")
        wanted, row = int(text.removeprefix(ID_PREFIX), 16), self._by_ending(path)
        if row is None or file_id(self._path(row)) != wanted:
            row = self._ids.get(wanted)
        return row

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
