"""A sample of a site's images, and what a model makes of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from modekit.core.card import Card
from modekit.core.data.dataset import DomainDataset
from modekit.core.data.site import SAMPLE, Site, require_enough
from modekit.core.depth import PixelRange, fitting_range
from modekit.core.images import Pixels, stored_range
from modekit.core.lineage import Lineage, Mask
from modekit.core.model import Model
from modekit.core.predictions import Predictions, predict_rows
from modekit.core.scores import Floats, Integers
from modekit.core.signature import signatures

_RANGES_READ, _MANY_BLANK = 50, 0.1


@dataclass(frozen=True)
class Observation:
    """A sample of the readable ones among a site's `images`, and a model's answers on it.

    `learned` marks those that it was trained or validated on, and `adapted` says whether it was
    adapted to them. `unlisted` are the folders that could not be read, and `unsupported` counts
    the images in formats that are not read.
    """

    site: str
    images: int
    paths: list[str]
    signatures: Floats
    predictions: Predictions
    learned: Mask
    adapted: bool = False
    unlisted: list[str] = field(default_factory=list)
    unsupported: int = 0

    @property
    def unread(self) -> float:
        """The share of the site's images that cannot be read."""
        readable = len(self.paths) / (len(self.paths) + len(self.predictions.failures))
        return 1 - readable * self.images / (self.images + self.unsupported)


def predict_all(
    model: Model,
    dataset: DomainDataset,
    rows: Integers,
    title: str,
    inspect: Callable[[Pixels], object] | None = None,
) -> Predictions:
    """With the probabilities, and any features. A probe's are cached, for `adapt` to find."""
    quick = getattr(model, "cached", lambda: model)()
    return predict_rows(
        quick, dataset, rows, title, keep_probabilities=True, keep_features=True, inspect=inspect
    )


def lacking_range(seen: Observation, card: Card) -> PixelRange | None:
    """The pixel range that the site needs, if its images decode blank or not at all without it."""
    found = seen.predictions
    paths = [*found.keys["path"][found.blank], *(failure.path for failure in found.failures)]
    ranges = list(filter(None, map(stored_range, paths[:_RANGES_READ])))
    if len(paths) < _MANY_BLANK * len(seen.paths) or not ranges:
        return None
    needed = fitting_range(np.min(ranges).item(), np.max(ranges).item()) or (0, 65535)
    return None if needed == (card.pixel_range or (0, 65535)) else needed


def observe(model: Model, site: Site, labelled: Integers | None = None) -> Observation:
    """The sample has the `labelled` rows too."""
    rows, dataset, styles = site.order[:SAMPLE], site.dataset, []
    if labelled is not None:
        rows = np.concatenate([rows, labelled[~np.isin(labelled, rows)]])

    def inspect(images: Pixels) -> None:
        styles.append(signatures(images))

    title = f"Reading {site.name}"
    found = predict_all(model, dataset, rows, title, inspect)
    require_enough(len(found), 1, f"None of {len(rows)} images of {site.name} can be read")
    card, lineage, name = model.card, Lineage.of(model), Path(site.name).resolve().name
    return Observation(
        site=site.name,
        images=len(dataset),
        paths=[dataset.path(row) for row in found.rows],
        signatures=np.concatenate(styles),
        predictions=found,
        learned=lineage.has_seen(found.keys, card.frame),
        adapted=lineage.was_adapted_to(found.keys, card.frame)
        or (name in card.unlisted_sites and lineage.has_name(name)),
        unlisted=[problem.path for problem in dataset.problems if problem.kind == "unreadable"],
        unsupported=dataset.unsupported,
    )
