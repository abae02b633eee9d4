"""The errors that reach users as a message instead of a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

from pydantic import ValidationError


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
    faults = []
    for fault in error.errors()[:10]:
        field = ".".join(part for part in fault["loc"] if isinstance(part, str))
        cause = fault["msg"].removeprefix("Value error, ")
        value = "" if isinstance(fault["input"], dict) else f"={fault['input']!r:.60}"
        faults.append(f"{field}{value}: {cause}" if field else cause)
    return "; ".join(faults)
