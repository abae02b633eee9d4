"""From a run to a picture of its search."""

from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from modekit.core.errors import InputError, unknown
from modekit.core.files import StrPath
from modekit.core.pictures import Tile, check_picture, save_sheet
from modekit.train.data.augment import to_pixels
from modekit.train.hardware.seeds import forked_rng
from modekit.train.runs.images import RunImages
from modekit.train.runs.load import TrainedModel, load_run
from modekit.train.styles.explorer import Explorer, SearchOptions
from modekit.train.styles.families.explorer import FamilyExplorer, FoundInFamilies
from modekit.train.styles.fourier import FourierStyle

_MOST_ROWS = 32
_MOST_COLUMNS = 12  # of providers, and of steps
_SLOTS_NAMED = 3
_SEARCHES = ("fast", "exact", "random")


@dataclass(frozen=True)
class ExploreResult:
    """The losses are means over the images on the sheet."""

    path: Path
    clean_loss: float
    explored_loss: float


def explore(
    run: StrPath | TrainedModel | None = None,
    *,
    out: StrPath | None = None,
    images: int = 6,
    search: Literal["fast", "exact", "random"] | None = None,
    data: StrPath | None = None,
    seed: int = 0,
) -> ExploreResult:
    """Draw validation images, their providers, each step of the search, and what it keeps.

    A MODE-X run shows each of its families of styles. A run without a search of its own is shown
    under MODE-F's.

    Args:
        run: A run's folder or a loaded run. By default the newest under `runs/`.
        out: The picture to write. By default `explore.png` in the run.
        images: The rows of the picture, up to 32.
        search: Takes the place of the run's own.
        data: The new place of a data set that has moved.
        seed: Decides the images and their providers.

    Returns:
        The picture's path, and the mean losses before and after the search.

    Raises:
        InputError: The run or its images cannot be opened.
    """
    if not 1 <= images <= _MOST_ROWS:
        raise InputError(f"--images must lie between 1 and {_MOST_ROWS}, not {images}.")
    if search not in (None, *_SEARCHES):
        raise unknown("search", str(search), _SEARCHES)
    model = run if isinstance(run, TrainedModel) else load_run(run)
    path = model.run / "explore.png" if out is None else Path(out)
    check_picture(path)
    explorer = _explorer(model, search)
    sources = RunImages(model.run, model.card.frame, data).required()
    rows = np.random.default_rng(seed).permutation(sources.validation)[:_MOST_ROWS]
    batch = model.tensor(sources.pixels(rows))
    count = min(images, len(rows))
    labels = torch.from_numpy(sources.labels[rows[:count]]).to(model.device)
    domains = torch.from_numpy(sources.domains[rows]).to(model.device)

    steps: list[tuple[Tensor, Tensor]] = []
    with forked_rng():
        torch.manual_seed(seed)
        palette = explorer.palette(batch, domains, count)
    found = explorer.search(model.method.classifier, palette, labels, lambda *s: steps.append(s))

    def losses(pictures: Tensor) -> Tensor:
        with torch.no_grad():
            return F.cross_entropy(model.method.classifier(pictures), labels, reduction="none")

    def column(pictures: Tensor, titles: list[str]) -> list[Tile]:
        captions = (
            f"{t}\nloss {loss:.3f}" for t, loss in zip(titles, losses(pictures), strict=True)
        )
        return list(map(Tile, to_pixels(pictures), captions))

    columns = [column(batch[:count], [model.card.classes[label][:22] for label in labels])]
    if isinstance(explorer, FamilyExplorer):
        assert isinstance(found, FoundInFamilies)
        with forked_rng():
            torch.manual_seed(seed)
            for family, name in enumerate(explorer.names):
                pictures = explorer.restyle(family, batch[:count], batch.roll(1, dims=0)[:count])
                columns.append(column(pictures, [name[:22]] * count))
        kept = [
            "\n".join(name[:22] for name, part in zip(explorer.names, parts, strict=True) if part)
            for parts in found.families.tolist()
        ]
    else:
        for slot, providers in list(enumerate(palette.slots.T))[1 : _MOST_COLUMNS + 1]:
            pixels = to_pixels(explorer.pool(batch)[providers])
            columns.append([Tile(p, f"provider {slot}") for p in pixels])
        shown = np.linspace(0, len(steps) - 1, min(len(steps), _MOST_COLUMNS), dtype=int)
        for step in np.unique(shown):
            pictures, alphas = steps[step]
            columns.append(column(pictures, [f"step {step}\n{_in_words(a)}" for a in alphas]))
        kept = list(map(_in_words, found.alpha))
    columns.append(column(found.images, [f"kept\n{words}" for words in kept]))
    save_sheet(list(zip(*columns, strict=True)), path)
    clean, explored = (losses(pictures).mean().item() for pictures in (batch[:count], found.images))
    return ExploreResult(path, clean, explored)


def _explorer(model: TrainedModel, search: str | None) -> Explorer:
    size, domains = model.card.size, len(model.card.sources)
    explorer = copy(
        model.explorer() or Explorer(FourierStyle(size), SearchOptions(), size, domains)
    )
    if search is not None:
        explorer.options = explorer.options.model_copy(update={"search": search})
    return explorer.to(model.device)


def _in_words(alpha: Tensor) -> str:
    """The largest weights, each behind its slot. Slot 0 is the image's own style."""
    largest = sorted(enumerate(alpha.tolist()), key=lambda slot: -slot[1])[:_SLOTS_NAMED]
    return "\u03b1 " + " ".join(
        f"{slot}:{weight:.0%}" for slot, weight in largest if weight > 0.005
    )
