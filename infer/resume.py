"""Taking up a file of predictions where it stopped."""

import csv
import os
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

import numpy as np

from modekit.core.card import Card
from modekit.core.console import log
from modekit.core.errors import InputError
from modekit.infer.predictor import Prediction, Predictor
from modekit.infer.rows import Columns, Format, Row, read_rows

_ROWS_CHECKED = 16
_TOLERANCE = 5e-3  # between devices


class ExistingRows:
    """The rows that a file already has, at eight bytes each.

    Two models' answers never share a file: the first rows whose images are still there are
    predicted again. As two models may agree on those, the note of `note_model` must fit too.
    """

    def __init__(self, out: Path, format: Format, predictor: Predictor, columns: Columns) -> None:
        keys, first, self.end = array("Q"), list[Row](), 0
        threshold, classes = columns.min_confidence, set(columns.classes)
        names = columns.names()
        try:
            for row, end in read_rows(out, format):
                keys.append(_key(row["path"]))
                self.end = end
                if list(row) != names:
                    raise _refusal(out, "has other columns than this model and these options give")
                if row["label"] not in classes:
                    raise _refusal(out, f"is from another model, with the class {row['label']}")
                if len(first) < _ROWS_CHECKED and os.path.isfile(row["path"]):  # noqa: PTH113
                    first.append(row)
                marked = str(row.get("uncertain")).lower() == "true"
                if marked != (threshold is not None and float(row["confidence"]) < threshold):
                    raise _refusal(out, "was written with another --min-confidence")
            if keys and not any((_compare(out, first, predictor), _noted(out, predictor.card))):
                log.warning("The images in %s are gone, so its model cannot be checked", out)
            if not keys and not _starts_like(out, columns.header(format) or '{"path"'):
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


def _compare(out: Path, rows: list[Row], predictor: Predictor) -> bool:
    """Whether any of the rows could be checked."""
    checked = False
    for old, new in zip(rows, predictor.stream(row["path"] for row in rows), strict=True):
        if isinstance(new, Prediction):
            now, checked = new.probabilities[predictor.card.classes.index(old["label"])], True
            if abs(now - float(old["confidence"])) > _TOLERANCE:
                raise _refusal(out, f"is from another model, or {old['path']} has changed")
    return checked


def note_model(out: Path, card: Card) -> None:
    """Leave a hidden file beside `out`, which says what model wrote it."""
    with suppress(OSError):  # the rows matter more
        _note(out).write_text(_fingerprint(card))


def _noted(out: Path, card: Card) -> bool:
    """Whether a note vouches for the model. A full disk leaves an empty one."""
    noted = _note(out).read_text() if _note(out).is_file() else ""
    if noted and noted != _fingerprint(card):
        raise _refusal(out, f"is from another model, as {_note(out).name} beside it says")
    return bool(noted)


def _note(out: Path) -> Path:
    real = out.resolve()
    return real.with_name(f".{real.name}.model")


def _fingerprint(card: Card) -> str:
    answers = [s.validation.top_probabilities.data for s in card.sources.values() if s.validation]
    point = [card.operating_point] if card.operating_point else []
    figures = (card.classes, card.temperature, answers, *point)
    return blake2b(ascii(figures).encode(), digest_size=16).hexdigest()


def _refusal(out: Path, cause: str) -> InputError:
    return InputError(f"Cannot resume: {out} {cause}. Repeat the first command, or change --out.")
