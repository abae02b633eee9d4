"""Reading the labels that a person gave to some of a site's images."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from modekit.core.data.dataset import name_key
from modekit.core.data.records import read_records
from modekit.core.data.site import Site, fingerprint
from modekit.core.errors import InputError, listing, unknown
from modekit.core.files import StrPath
from modekit.core.scores import UNLABELLED, Integers
from modekit.core.spreadsheet import uncell

_COLUMNS = ("path", "label")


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
        Path(file), None, lambda cells: len({*map(name_key, cells)} & {*_COLUMNS})
    )
    header = [name_key(name) for name in records.columns]
    if any(header.count(name) != 1 for name in _COLUMNS):
        raise InputError(
            f"{file} needs one column path and one column label, as 'modekit label' writes them. "
            f"It has: {listing(records.columns) or 'none'}."
        )
    numbers = {name_key(name): label for label, name in enumerate(classes)} | {"": UNLABELLED}
    find, found = _finder(site), dict[int, int]()
    for line, cells in records.rows:
        path, name = (uncell(cells[header.index(column)]) for column in _COLUMNS)
        if not (path or name):
            continue
        try:
            if name_key(name) not in numbers:
                raise unknown("class", name, classes)
            row, label = find(path), numbers[name_key(name)]
            if found.setdefault(row, label) != label:
                raise InputError(f"{path} is listed twice, with different labels.")
        except InputError as error:
            raise InputError(f"{records.where(line)}: {error}") from None
    labels = SiteLabels(np.array(list(found), np.int64), np.array(list(found.values()), np.int64))
    if not len(labels.filled.rows):
        raise InputError(
            f"{file} has no label yet. Fill it in, or give the file that its page saves, which a "
            "browser puts among the downloads."
        )
    return labels


def _finder(site: Site) -> Callable[[str], int]:
    """A path may end in an image's place within the site, so the site may have moved."""
    dataset = site.dataset
    places = {_plain(entry.file): row for row, entry in enumerate(dataset.entries)}
    places |= {_plain(str(Path(dataset.path(row)).absolute())): row for row in site.order.tolist()}

    def find(path: str) -> int:
        parts = _plain(path).split("/")
        endings = ("/".join(parts[first:]) for first in range(len(parts)))
        row = next((places[ending] for ending in endings if ending in places), None)
        namesake = row is not None and Path(path).is_absolute() and fingerprint(path)
        if row is None or (namesake and namesake != fingerprint(dataset.path(row))):
            raise InputError(f"'{path}' is no image of {site.name}. Is this another site's file?")
        return row

    return find


def _plain(path: str) -> str:
    text = path.encode(errors="backslashreplace").decode()  # as a name that is no UTF-8 is written
    return unicodedata.normalize("NFC", text.replace("\\", "/"))
