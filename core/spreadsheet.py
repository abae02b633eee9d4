"""CSV cells that a spreadsheet shows as they were written."""

import csv
import io
import re
from collections.abc import Iterable

_FORMULA = re.compile(r"(?!-\d+$)'*\s*[=+\-@\t\r]")


def cell(text: str) -> str:
    """An apostrophe keeps text such as `=A1` from being run as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def uncell(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text[1:]) else text


def csv_line(values: Iterable[object]) -> str:
    line = io.StringIO()
    cells = (str(value).lower() if isinstance(value, bool) else value for value in values)
    csv.writer(line).writerow(cell(value) if isinstance(value, str) else value for value in cells)
    return line.getvalue().removesuffix("\r\n") + "\n"
