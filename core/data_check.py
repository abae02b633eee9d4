"""Looking a data set over before training on it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from modekit.core.console import Bar
from modekit.core.data.copies import COARSE, FINE, Thumbnails, find_scenes, fine_frame, thumbnails
from modekit.core.data.dataset import DomainDataset, NoLabelsError, Problem, Split
from modekit.core.data.index import Layout, index_dataset
from modekit.core.data.problems import (
    blank_problems,
    content_problems,
    copy_problems,
    index_problems,
    leak_problems,
    near_copy_problems,
)
from modekit.core.depth import parse_range
from modekit.core.files import StrPath
from modekit.core.images import Frame, load_image
from modekit.core.loading import decode_batches, digest, is_blank
from modekit.core.pictures import Tile, check_picture, protect_dataset, save_sheet
from modekit.core.scores import UNLABELLED, Integers

_SHEET_DOMAINS, _SHEET_CLASSES, _SHEET_COLUMNS = 40, 24, 12


@dataclass(frozen=True)
class CheckResult:
    """`domains` and `counts` (by domain, then class) include unreadable images."""

    layout: str
    domains: dict[str, int]
    classes: list[str]
    counts: dict[str, dict[str, int]]
    problems: list[Problem]


def check(
    data: StrPath,
    *,
    layout: Layout = "auto",
    lists: str | None = None,
    group_by: str | None = None,
    columns: str | Mapping[str, str] | None = None,
    classes: str | Mapping[str, str] | None = None,
    encoding: str | None = None,
    pixel_range: str | Sequence[float] | None = None,
    sheet: StrPath | None = None,
) -> CheckResult:
    """Count a data set's images, decode each, and list its problems.

    Args:
        data: A folder of images, with or without labels, or a table.
        layout: What the top folders are, where that is ambiguous.
        lists: The folder of the official split lists, or "none".
        group_by: A regular expression. Paths with the same match are one group. Or "none".
        columns: A table's columns, as in "path=scan,label=finding".
        classes: The classes of some labels, as in "0=sound,1=cracked".
        encoding: That of tables and lists, if it is not UTF-8.
        pixel_range: The values of black and of white, in images of more than 8 bits a channel.
        sheet: A picture to draw, with a sample of each domain and class.

    Returns:
        The layout in words, the counts, and the problems.

    Raises:
        InputError: `data` holds no data set, or its layout is ambiguous.
    """
    if sheet is not None:
        check_picture(Path(sheet))
    frame = Frame((64, 64), pixel_range=None if pixel_range is None else parse_range(pixel_range))
    index = partial(
        index_dataset, data, group_by=group_by, columns=columns, classes=classes, encoding=encoding
    )
    try:
        dataset = index(layout=layout, lists=lists)
    except NoLabelsError as error:
        dataset = index(require_labels=False)
        lack = Problem(
            "unlabelled", str(data), f"usable for prediction, but not for training. {error}"
        )
        dataset = replace(dataset, layout="unlabelled images", problems=(lack, *dataset.problems))
    protect_dataset(sheet, dataset)
    problems, blank = index_problems(dataset), list[str]()
    digests: list[int] = []
    coarse = np.zeros((len(dataset), 3 + COARSE**2), np.uint8)
    with Bar("Reading images", len(dataset)) as bar:
        for batch in decode_batches(map(dataset.path, range(len(dataset))), frame):
            coarse[len(digests) + np.flatnonzero(batch.readable)] = thumbnails(batch.images, COARSE)
            images = iter(batch.images)
            digests += (digest(next(images)) if readable else 0 for readable in batch.readable)
            paths = compress(batch.paths, batch.readable)
            blank += compress(paths, map(is_blank, batch.images))
            problems += (Problem("unreadable", f.path, f.message) for f in batch.failures.values())
            bar.advance(len(batch.paths))
    pictures = np.array(digests, np.uint64)
    problems += blank_problems(blank, frame)
    problems += content_problems([dataset.path(row) for row in np.flatnonzero(pictures)])
    scenes = find_scenes(coarse, dataset.labels, pictures, partial(_fine, dataset, frame))
    problems += _leaks(dataset, pictures, scenes)
    problems += copy_problems(dataset, pictures)
    problems += near_copy_problems(dataset, pictures, scenes)
    if sheet is not None and pictures.any():
        _draw(dataset.where(pictures != 0), Path(sheet), frame)
    counts = {
        domain: dict(zip(dataset.classes, row, strict=True))
        for domain, row in zip(dataset.domain_names, dataset.counts().tolist(), strict=True)
    }
    domains = dict(zip(dataset.domain_names, np.bincount(dataset.domains).tolist(), strict=True))
    return CheckResult(dataset.layout, domains, list(dataset.classes), counts, problems)


def _fine(dataset: DomainDataset, frame: Frame, rows: Integers) -> Thumbnails:
    fine, done = np.zeros((len(rows), 3 + FINE**2), np.uint8), 0
    for batch in decode_batches(map(dataset.path, rows), fine_frame(frame)):
        fine[done + np.flatnonzero(batch.readable)] = thumbnails(batch.images, FINE)
        done += len(batch.paths)
    return fine


def _leaks(
    dataset: DomainDataset, digests: NDArray[np.uint64], scenes: Integers
) -> Iterator[Problem]:
    test = dataset.splits == Split.TEST
    paths = [dataset.path(row) for row in np.flatnonzero(test)]
    same = np.isin(digests[test], digests[~test & (digests != 0)])
    return leak_problems(paths, same | np.isin(scenes[test], scenes[~test]))


def _draw(dataset: DomainDataset, path: Path, frame: Frame) -> None:
    """A row for each domain, with the classes in the same columns throughout."""
    generator = np.random.default_rng(0)
    classes = dict(enumerate(dataset.classes[:_SHEET_CLASSES])) or {UNLABELLED: ""}
    each = max(1, _SHEET_COLUMNS // len(classes))
    rows = []
    for domain, name in enumerate(dataset.domain_names[:_SHEET_DOMAINS]):
        tiles: list[Tile | None] = []
        for label, title in classes.items():
            found = np.flatnonzero((dataset.domains == domain) & (dataset.labels == label))
            chosen = generator.permutation(found)[:each]
            for row in chosen:
                image = load_image(dataset.path(row), replace(frame, size=(128, 128), fit="pad"))
                tiles.append(Tile(image, f"{name}\n{title}"))
            tiles += [None] * (each - len(chosen))
        rows.append(tiles)
    save_sheet(rows, path)
