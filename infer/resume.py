"""Taking up a file of predictions where it stopped."""

import csv
import os
from array import array
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from pathlib import Path

import numpy as np

from modekit.core.errors import InputError
from modekit.infer.predictor import Prediction, Predictor
from modekit.infer.rows import Columns, Format, Row, flat, read_rows

_ROWS_CHECKED = 16
_TOLERANCE = 5e-3  # between devices


class ExistingRows:
    """The rows that a file already has, at eight bytes each.

    The first of them are predicted again, so that two models' answers never share a file.
    """

    def __init__(self, out: Path, format: Format, predictor: Predictor, columns: Columns) -> None:
        keys, first, self.end = array("Q"), list[Row](), 0
        threshold = columns.min_confidence
        try:
            for row, end in read_rows(out, format):
                keys.append(_key(row["path"]))
                self.end = end
                if len(first) < _ROWS_CHECKED:
                    first.append(row)
                marked = str(row.get("uncertain")).lower() == "true"
                if marked != (threshold is not None and float(row["confidence"]) < threshold):
                    raise _refusal(out, "was written with another --min-confidence")
            _compare(out, first, predictor, columns)
            if not first and not _starts_like(out, columns.header(format) or '{"path"'):
                raise _refusal(out, "is not a file of such predictions")
        except (ValueError, KeyError, TypeError, AttributeError, csv.Error) as error:
            raise _refusal(out, "is not a file of predictions") from error
        self.count = len(keys)
        self._keys, self._unmet = np.unique(np.array(keys, np.uint64), return_counts=True)

    def without(self, paths: Iterable[str]) -> Iterator[str]:
        """The paths that have no row yet."""
        for path in paths:
            key = np.uint64(_key(path))
            place = self._keys.searchsorted(key)
            if place < len(self._keys) and self._keys[place] == key and self._unmet[place]:
                self._unmet[place] -= 1
            else:
                yield path


def _key(path: str) -> int:
    whole = os.fsencode(os.path.abspath(path))  # noqa: PTH100 (links stay as they are named)
    return int.from_bytes(blake2b(whole, digest_size=8).digest())


def _starts_like(out: Path, opening: str) -> bool:
    expected = opening.rstrip("\n").encode()
    with out.open("rb") as file:
        return expected.startswith(file.read(len(expected)))


def _compare(out: Path, rows: list[Row], predictor: Predictor, columns: Columns) -> None:
    for old, new in zip(rows, predictor.stream(row["path"] for row in rows), strict=True):
        if isinstance(new, Prediction):
            if list(old) != list(flat(columns.row(new))):
                raise _refusal(out, "has other columns than these options give")
            known = old["label"] in columns.classes
            now = new.probabilities[columns.classes.index(old["label"])] if known else np.inf
            if abs(now - float(old["confidence"])) > _TOLERANCE:
                raise _refusal(out, f"is from another model, or {old['path']} has changed")


def _refusal(out: Path, cause: str) -> InputError:
    return InputError(f"Cannot resume: {out} {cause}. Repeat the first command, or change --out.")
