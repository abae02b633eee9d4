"""Results on standard output: as tables and lines, or as one JSON document."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import fields, is_dataclass
from typing import Annotated, Any

from typer import Option

Json = Annotated[bool, Option("--json", help="Print one JSON document, and nothing else.")]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """A name from a user's disk cannot steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str = "") -> None:
    print(printable(text))


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def between(interval: tuple[float, float] | None) -> str:
    return " to ".join(map(percent, interval)) if interval else "-"


def scored(accuracy: float, interval: tuple[float, float] | None) -> str:
    return percent(accuracy) + (f" (95% interval: {between(interval)})" if interval else "")


def table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """Columns that are never cut or wrapped. The first `left` are aligned to the left."""
    from rich.cells import cell_len

    lines = [[printable(str(cell)) for cell in row] for row in [header, *rows]]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        cells = [line[i] + gap if i < left else gap + line[i] for i, gap in enumerate(gaps)]
        print("  ".join(cells).rstrip())


def print_json(result: object) -> None:
    print(json.dumps(result, default=_plain, indent=2))


def _plain(value: Any) -> object:
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value) if field.repr}
    return dict(value) if hasattr(value, "model_dump") else os.fspath(value)
