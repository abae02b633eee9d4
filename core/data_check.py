"""Looking a data set over before training on it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from modekit.core.console import Bar
from modekit.core.data.dataset import DomainDataset, Problem
from modekit.core.data.index import Layout, index_dataset
from modekit.core.data.problems import copy_problems, index_problems, near_copy_problems
from modekit.core.files import StrPath
from modekit.core.images import Frame, load_image
from modekit.core.loading import decode_batches, digest
from modekit.core.pictures import Tile, check_picture, save_sheet

_FRAME = Frame((64, 64))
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
    sheet: StrPath | None = None,
) -> CheckResult:
    """Count a data set's images, decode each, and list its problems.

    Args:
        data: A folder of images, or a CSV table.
        layout: What the top folders are, where that is ambiguous.
        lists: The folder of the official split lists, or "none".
        group_by: A regular expression. Paths with the same match are one group.
        sheet: A picture to draw, with a sample of each domain and class.

    Returns:
        The layout in words, the counts, and the problems.

    Raises:
        InputError: `data` holds no data set, or its layout is ambiguous.
    """
    if sheet is not None:
        check_picture(Path(sheet))
    dataset = index_dataset(data, layout=layout, lists=lists, group_by=group_by)
    problems = index_problems(dataset)
    digests: list[int] = []
    thumbnails = np.zeros((len(dataset), 16, 16), np.uint8)
    with Bar("Reading images", len(dataset)) as bar:
        for batch in decode_batches(map(dataset.path, range(len(dataset))), _FRAME):
            grey = batch.images.reshape(-1, 16, 4, 16, 12).mean(axis=(2, 4), dtype=np.float32)
            thumbnails[len(digests) + np.flatnonzero(batch.readable)] = grey.round()
            images = iter(batch.images)
            digests += (digest(next(images)) if readable else 0 for readable in batch.readable)
            problems += (Problem("unreadable", f.path, f.message) for f in batch.failures.values())
            bar.advance(len(batch.paths))
    pictures = np.array(digests, np.uint64)
    problems += copy_problems(dataset, pictures)
    problems += near_copy_problems(dataset, pictures, thumbnails)
    if sheet is not None and pictures.any():
        _draw(dataset.where(pictures != 0), Path(sheet))
    counts = {
        domain: dict(zip(dataset.classes, row, strict=True))
        for domain, row in zip(dataset.domain_names, dataset.counts().tolist(), strict=True)
    }
    domains = {domain: sum(row.values()) for domain, row in counts.items()}
    return CheckResult(dataset.layout, domains, list(dataset.classes), counts, problems)


def _draw(dataset: DomainDataset, path: Path) -> None:
    """A row for each domain, with the classes in the same columns throughout."""
    generator = np.random.default_rng(0)
    classes = dataset.classes[:_SHEET_CLASSES]
    each = max(1, _SHEET_COLUMNS // len(classes))
    rows = []
    for domain, name in enumerate(dataset.domain_names[:_SHEET_DOMAINS]):
        tiles: list[Tile | None] = []
        for label, title in enumerate(classes):
            found = np.flatnonzero((dataset.domains == domain) & (dataset.labels == label))
            chosen = generator.permutation(found)[:each]
            for row in chosen:
                image = load_image(dataset.path(row), Frame((128, 128), "pad"))
                tiles.append(Tile(image, f"{name}\n{title}"))
            tiles += [None] * (each - len(chosen))
        rows.append(tiles)
    save_sheet(rows, path)
