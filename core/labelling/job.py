"""`modekit label`: a random sample of a site, as a CSV file and a page on which to fill it in."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from string import ascii_lowercase
from typing import Unpack

import numpy as np

from modekit.core.card import Card
from modekit.core.console import log
from modekit.core.data.index import Data
from modekit.core.data.names import name_key
from modekit.core.data.reading import Reading, with_range
from modekit.core.data.site import SAMPLE, Site, open_site
from modekit.core.errors import InputError
from modekit.core.files import StrPath, write_text
from modekit.core.images import ImageError
from modekit.core.labelling.read import ID_COLUMN, Listed, image_id, read_lines
from modekit.core.lineage import Lineage
from modekit.core.loading import keys_of
from modekit.core.model import Model, as_model
from modekit.core.outputs import is_own_file, protect
from modekit.core.pages import render, thumbnail
from modekit.core.scores import UNLABELLED
from modekit.core.spreadsheet import csv_line, uncell

_SIDE = 448
_KEYS = "1234567890" + ascii_lowercase


@dataclass(frozen=True)
class LabelResult:
    """The CSV file at `path` lists the `images` to label, and `page` shows them.

    `labelled` counts the labels that the file has from earlier rounds.
    """

    path: Path
    images: int
    page: Path
    labelled: int = 0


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
        count: The images to label in this round, 500 at most.
        out: The CSV file to write, or to go on with. Its labels stay, and none of its images is
            drawn again. The page gets the same name, ending in `.html`.
        seed: Decides the sample.
        reading: How to read the site, as for `check`.

    Returns:
        The two files, and the number of images.

    Raises:
        InputError: No image is left to draw, or `out` exists and is no labels file of this site.
    """
    opened = with_range(as_model(model), reading.get("pixel_range"))
    path, card = Path(out), opened.card
    if path.suffix.lower() != ".csv":
        raise InputError(f"--out {path}: the name must end in .csv.")
    if not 1 <= count <= SAMPLE:
        raise InputError(f"--count must lie between 1 and {SAMPLE}, not {count}.")
    site, page = open_site(target, card.classes, seed, reading), path.with_suffix(".html")
    protect(page, "labelling page")
    columns, lines = _so_far(path, site, card)
    last = max((line.place or 0 for line in lines if line.label != UNLABELLED), default=0)
    kept, asked = list[Listed](), list[tuple[Listed, str]]()
    for line in sorted(lines, key=lambda line: line.place or 0):
        row = line.row if (line.place or 0) > last else None
        if row is not None and (picture := _picture(site, row, card)):
            asked.append((line, picture))
        else:
            kept.append(line)
    waiting, place = len(asked), max((line.place or 0 for line in lines), default=0)
    for row in _unasked(opened, site, lines):
        if len(asked) >= count:
            break
        if picture := _picture(site, row, card):
            file, place = str(Path(site.dataset.path(row)).absolute()), place + 1
            cells = [file, image_id(file, place), *[""] * (len(columns) - 2)]
            asked.append((Listed(cells, row, UNLABELLED, place), picture))
    if not asked:
        done = f"All images of {site.name} that can be read have been drawn already."
        raise InputError(done if lines or card.adapted else f"No image of {site.name} can be read.")
    if len(asked) < count:
        log.warning("Only %d images could be drawn", len(asked))
    before = csv_line(columns) + "".join(csv_line(line.cells) for line in kept)
    rows, pictures = [csv_line(line.cells) for line, _ in asked], [each for _, each in asked]
    task = {
        "id": sha256(ascii([before, rows, card.classes, pictures]).encode()).hexdigest(),
        "before": before,
        "rows": [row.removesuffix("\n") for row in rows],
        "cells": [csv_line([name]) for name in card.classes],
        "classes": card.classes,
        "keys": _keys(card.classes),
        "pictures": pictures,
    }
    write_text(page, render(__package__, "label.html", task=task, site=site.name, file=path.name))
    if len(asked) > waiting:
        write_text(path, before + "".join(rows))
    return LabelResult(path, len(asked), page, sum(line.label != UNLABELLED for line in lines))


def _so_far(path: Path, site: Site, card: Card) -> tuple[list[str], list[Listed]]:
    """Any file to go on with: the path and the id, a user's own columns, and the label."""
    if not path.is_file() or not path.stat().st_size:
        return ["path", ID_COLUMN, "label"], []
    try:
        if is_own_file(path):
            raise InputError("It is a table of predictions.")
        columns, lines = read_lines(path, site, card.classes)
    except InputError as error:
        raise InputError(
            f"{path} exists, and labelling cannot go on with it. {error} "
            "Fix it, or give another --out."
        ) from None
    keys = [name_key(name) for name in columns]
    others = [number for number, key in enumerate(keys) if key not in ("path", ID_COLUMN, "label")]

    def arranged(line: Listed) -> Listed:
        cells = dict(zip(keys, map(uncell, line.cells), strict=True))
        own = cells.get(ID_COLUMN, "")
        if line.row is not None and line.place:
            own = image_id(site.dataset.path(line.row), line.place)
        more = (uncell(line.cells[number]) for number in others)
        return replace(line, cells=[cells["path"], own, *more, cells["label"]])

    own = (uncell(columns[number]) for number in others)
    return ["path", ID_COLUMN, *own, "label"], list(map(arranged, lines))


def _unasked(model: Model, site: Site, lines: list[Listed]) -> list[int]:
    """The site's order, without what the file lists and any labels that adapting has learned."""
    listed = [line.row for line in lines if line.row is not None]
    rows = site.order[~np.isin(site.order, listed)]
    if learned := sum(len(each.labelled) for each in model.card.adapted):
        rows, frame = rows[: SAMPLE + learned], model.card.frame
        keys = keys_of(map(site.dataset.path, rows), frame)
        rows = rows[~Lineage.of(model).has_seen(keys, frame)]
    return list(rows.tolist())


def _picture(site: Site, row: int, card: Card) -> str | None:
    try:
        return thumbnail(site.dataset.path(row), _SIDE, card.pixel_range)
    except ImageError as error:
        log.warning("unreadable: %s", error)
        return None


def _keys(classes: Sequence[str]) -> list[str]:
    """Classes that are digits or letters are their own keys."""
    own = [name.lower() for name in classes]
    return own if set(own) <= set(_KEYS) else list(_KEYS[: len(classes)])
