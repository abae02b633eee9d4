"""Predictions as rows of CSV or JSON Lines, and those rows read back."""

import csv
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from modekit.core.card import DIGITS, Card
from modekit.core.predicting import Prediction
from modekit.core.spreadsheet import csv_line, uncell

Format = Literal["csv", "jsonl"]
Row = dict[str, Any]


@dataclass(frozen=True)
class Columns:
    """What each row holds, beyond the path, the label and the confidence."""

    classes: tuple[str, ...]
    top_k: int
    probabilities: bool
    min_confidence: float | None
    unknown: bool = False

    @classmethod
    def of(cls, card: Card, top_k: int, probabilities: bool, min_confidence: float | None) -> Self:
        """A `min_confidence` that is given takes the place of the file's."""
        threshold = card.min_confidence if min_confidence is None else min_confidence
        return cls(card.classes, top_k, probabilities, threshold, card.unknown is not None)

    def row(self, prediction: Prediction) -> Row:
        confidence = round(prediction.confidence, DIGITS)
        row: Row = {"path": prediction.path, "label": prediction.label, "confidence": confidence}
        if self.min_confidence is not None:
            row["uncertain"] = confidence < self.min_confidence
        if prediction.blank:  # no column, so that a CSV file has the same ones for any images
            row["blank"] = True
        if self.unknown:
            row |= {
                "unknown": prediction.unknown,
                "novelty": round(prediction.novelty or 0, DIGITS),
            }
        if self.top_k > 1 or self.probabilities:
            values = prediction.probabilities.astype(float).round(DIGITS).tolist()
            if self.top_k > 1:
                order = prediction.ranking(self.classes, self.top_k)
                row["top"] = [{"label": self.classes[i], "confidence": values[i]} for i in order]
            if self.probabilities:
                row["probabilities"] = dict(zip(self.classes, values, strict=True))
        return row

    def names(self) -> list[str]:
        example = Prediction("", self.classes[0], 0, np.zeros(len(self.classes), np.float32))
        return list(flat(self.row(example)))

    def header(self, format: Format) -> str:
        return csv_line(self.names()) if format == "csv" else ""


def flat(row: Row) -> Row:
    cells = {
        key: value for key, value in row.items() if key not in ("top", "probabilities", "blank")
    }
    for rank, guess in enumerate(row.get("top", [])[1:], 2):
        cells |= {f"{key}_{rank}": value for key, value in guess.items()}
    return cells | {f"p_{name}": value for name, value in row.get("probabilities", {}).items()}


def line(row: Row, format: Format) -> str:
    return csv_line(flat(row).values()) if format == "csv" else json.dumps(row) + "\n"


def read_rows(path: Path, format: Format) -> Iterator[tuple[Row, int]]:
    """Each whole row, flat, with the byte at which it ends. A row cut short is not one."""
    end = 0

    def whole_lines() -> Iterator[str]:
        nonlocal end
        with path.open("rb") as file:
            for raw in file:
                if raw.endswith(b"\n"):
                    end += len(raw)
                    yield raw.decode("utf-8-sig", "surrogateescape")

    if format == "jsonl":
        for text in whole_lines():
            yield flat(json.loads(text)), end
        return
    for row in csv.DictReader(whole_lines()):
        if None in row.values():  # cut inside a name that holds a line break
            return
        yield row | {"path": uncell(row["path"]), "label": uncell(row["label"])}, end
