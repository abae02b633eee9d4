"""`modekit label`: a random sample of a site, as a CSV file and a page on which to fill it in."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice
from pathlib import Path
from string import ascii_lowercase
from typing import Unpack

from modekit.core.card import Card
from modekit.core.console import log
from modekit.core.data.index import Data
from modekit.core.data.reading import Reading, with_range
from modekit.core.data.site import SAMPLE, Site, open_site
from modekit.core.errors import InputError
from modekit.core.files import StrPath, write_text
from modekit.core.images import ImageError
from modekit.core.labelling.read import ID_COLUMN, ID_PREFIX
from modekit.core.loading import file_id
from modekit.core.model import Model, as_model
from modekit.core.outputs import protect
from modekit.core.pages import render, thumbnail
from modekit.core.spreadsheet import csv_line

_SIDE = 448
_KEYS = "1234567890" + ascii_lowercase


@dataclass(frozen=True)
class LabelResult:
    """The CSV file at `path` lists the `images`, and `page` shows them."""

    path: Path
    images: int
    page: Path


def label(
    model: Model | StrPath,
    target: Data | Site,
    *,
    count: int = 50,
    out: StrPath = "labels.csv",
    seed: int = 0,
    **reading: Unpack[Reading],
) -> LabelResult:
    """Draw a random sample of a site for a person to label. The model is asked for no answer.

    Args:
        model: A run or an ONNX file, which gives the classes.
        target: Any folder of images, or a CSV table.
        count: The images to draw, 500 at most. A larger sample begins with a smaller one.
        out: The CSV file to write. The page gets the same name, ending in `.html`.
        seed: Decides the sample. `diagnose` needs the same.
        reading: How to read the site, as for `check`.

    Returns:
        The two files, and the number of images.

    Raises:
        InputError: The site has under 50 images, or `out` exists with other content.
    """
    path, card = Path(out), with_range(as_model(model), reading.get("pixel_range")).card
    if path.suffix.lower() != ".csv":
        raise InputError(f"--out {path}: the name must end in .csv.")
    if not 1 <= count <= SAMPLE:
        raise InputError(f"--count must lie between 1 and {SAMPLE}, not {count}.")
    site, page = open_site(target, card.classes, seed, reading), path.with_suffix(".html")
    protect(page, "labelling page")
    shown = dict(islice(filter(None, (_show(p, card) for p in site.paths[:SAMPLE])), count))
    if not shown:
        raise InputError(f"No image of {site.name} can be read.")
    if len(shown) < count:
        log.warning("Only %d images could be drawn", len(shown))
    header = csv_line(["path", ID_COLUMN, "label"])
    rows = [csv_line([file, f"{ID_PREFIX}{file_id(file):016x}", ""]) for file in shown]
    blank = header + "".join(rows)
    if path.exists() and path.read_bytes() != blank.encode(errors="backslashreplace"):
        raise InputError(f"{path} exists, and may hold labels. Give another --out.")
    task = {
        "id": sha256(ascii([blank, card.classes, *shown.values()]).encode()).hexdigest(),
        "header": header,
        "rows": [row.removesuffix("\n") for row in rows],
        "cells": [csv_line([name]) for name in card.classes],
        "classes": card.classes,
        "keys": _keys(card.classes),
        "pictures": list(shown.values()),
    }
    write_text(page, render(__package__, "label.html", task=task, site=site.name, file=path.name))
    write_text(path, blank)
    return LabelResult(path, len(shown), page)


def _show(path: str, card: Card) -> tuple[str, str] | None:
    try:
        return str(Path(path).absolute()), thumbnail(path, _SIDE, card.pixel_range)
    except ImageError as error:
        log.warning("unreadable: %s", error)
        return None


def _keys(classes: Sequence[str]) -> list[str]:
    """Classes that are digits or letters are their own keys."""
    own = [name.lower() for name in classes]
    return own if set(own) <= set(_KEYS) else list(_KEYS[: len(classes)])
