"""The errors that reach users as a message instead of a traceback."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from itertools import filterfalse

from pydantic import ValidationError

# pydantic lists the types that a field allows as if they were its parts.
_MEMBER_OF_UNION = re.compile(r"[a-z-]+\[.*\]|(constrained-)?(bool|int|float|str)")


class ModekitError(Exception):
    """The job could not be done. The message gives the cause and the way out."""


class InputError(ModekitError):
    """A file, a name or a setting given by the user is wrong."""


def listing(names: Iterable[object], most: int = 20) -> str:
    """Names joined by commas, cut short after `most`."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among the known ones."""
    known = sorted(known)
    close = get_close_matches(name.lower(), known, n=1)
    hint = f" Did you mean '{close[0]}'?" if close else ""
    return InputError(f"Unknown {kind} '{name}'.{hint} Choose from: {listing(known, 80)}.")


def explain(error: ValidationError) -> str:
    """Each field that failed validation, with its value and what was wrong with it."""
    causes: dict[str, list[str]] = {}
    for fault in error.errors()[:10]:
        names = (part for part in fault["loc"] if isinstance(part, str))
        field = ".".join(filterfalse(_MEMBER_OF_UNION.fullmatch, names))
        if field and not isinstance(fault["input"], dict):
            field += f"={fault['input']!r:.60}"
        causes.setdefault(field, []).append(fault["msg"].removeprefix("Value error, "))
    faults = {
        field: "; ".join(dict.fromkeys(own)).replace("; Input should be", ", or")
        for field, own in causes.items()
    }
    return "; ".join(f"{field}: {cause}" if field else cause for field, cause in faults.items())
