"""Drawing to picture files. Matplotlib is imported only when something is drawn."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from modekit.core.data.dataset import DomainDataset
from modekit.core.errors import InputError, listing
from modekit.core.files import StrPath, replacing
from modekit.core.images import Pixels, is_image_name
from modekit.core.outputs import PICTURE_MARK, protect
from modekit.core.predictions import Predictions

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MARKS: dict[str, dict[str, Any]] = {
    ".png": {"metadata": {"Software": PICTURE_MARK}},
    **{suffix: {"pil_kwargs": {"comment": PICTURE_MARK}} for suffix in (".jpg", ".jpeg")},
    **{suffix: {"metadata": {"Creator": PICTURE_MARK}} for suffix in (".svg", ".pdf")},
}
_MOST_CLASSES_DRAWN = 60


@dataclass(frozen=True)
class Tile:
    image: Pixels
    caption: str


def check_picture(path: Path) -> None:
    if path.suffix.lower() not in _MARKS:
        raise InputError(f"{path}: a picture's name must end in one of {listing(_MARKS)}.")
    protect(path, "picture")


def protect_dataset(picture: StrPath | None, dataset: DomainDataset) -> None:
    """Refuse a picture that other programs would take for one of a data set's images."""
    if picture is not None and is_image_name(Path(picture).name):
        homes = {entry.file.rpartition("/")[0] for entry in dataset.entries}
        if Path(picture).parent.resolve() in {(dataset.root / home).resolve() for home in homes}:
            raise InputError(f"{picture} would lie among the images. Give another folder.")


@contextmanager
def figure(width: float, height: float) -> Iterator["Figure"]:
    """A figure, in inches, on which a user's `$x$` stays text."""
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    style = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    with rc_context(style), warnings.catch_warnings(action="ignore", category=UserWarning):  # type: ignore[arg-type]
        yield Figure(figsize=(width, height), layout="constrained")


@contextmanager
def drawing(path: Path, width: float, height: float) -> Iterator["Figure"]:
    """A figure that is saved to `path` when the block ends."""
    check_picture(path)
    with figure(width, height) as canvas, replacing(path) as partial:
        yield canvas
        canvas.savefig(partial, dpi=100, **_MARKS.get(path.suffix.lower(), {}))


def save_sheet(rows: Sequence[Sequence[Tile | None]], path: Path) -> None:
    """A grid of captioned images."""
    tiles = [tile for row in rows for tile in row if tile]
    height, width = tiles[0].image.shape[:2]
    lines = max(tile.caption.count("\n") + 1 for tile in tiles)
    picture, caption = min(1.2 * height / width, 2.4), 0.14 * lines + 0.12
    columns, row_height = max(map(len, rows)), picture + caption
    with drawing(path, 1.3 * columns, row_height * len(rows)) as canvas:
        axes = canvas.add_axes((0, 0, 1, 1))
        for y, row in enumerate(rows):
            for x, tile in enumerate(row):
                if tile:
                    top = y * row_height + 0.05
                    box = (x + 0.04, x + 0.96, top + picture, top)
                    axes.imshow(tile.image, extent=box, aspect="auto")
                    below = top + picture + 0.03
                    axes.text(x + 0.5, below, tile.caption, ha="center", va="top", size=7.5)
        axes.set(xlim=(0, columns), ylim=(len(rows) * row_height, 0))
        axes.set_axis_off()
        canvas.set_layout_engine("none")


def save_confusion(predictions: Predictions, classes: Sequence[str], path: Path) -> None:
    """The confusion matrix, shaded by row. Of very many classes, those with the most mistakes."""
    mistakes = np.bincount(predictions.labels[~predictions.correct], minlength=len(classes))
    drawn = np.sort(np.argsort(-mistakes, kind="stable")[:_MOST_CLASSES_DRAWN])
    names = [classes[label] for label in drawn]
    rows = predictions.confusion(drawn, len(classes))
    counts, totals = rows[:, drawn], rows.sum(axis=1, keepdims=True).clip(min=1)
    side = 3 + 0.3 * len(names)
    with drawing(path, side, side) as canvas:
        axes = canvas.subplots()
        axes.imshow(counts / totals, cmap="Blues", vmin=0, vmax=1)
        axes.set_xticks(range(len(names)), names, rotation=60, ha="right")
        axes.set_yticks(range(len(names)), names)
        axes.set(xlabel="predicted", ylabel="true", title=f"Accuracy {predictions.accuracy:.1%}")
        for y, x in np.argwhere(counts):
            colour = "white" if counts[y, x] > totals[y, 0] / 2 else "black"
            axes.text(x, y, str(counts[y, x]), ha="center", va="center", size=8, color=colour)
