"""A sample of a site's images, and what a model makes of it."""

from dataclasses import dataclass, field

import numpy as np

from modekit.core.data.site import SAMPLE, Site, require_enough
from modekit.core.images import Pixels
from modekit.core.loading import digest
from modekit.core.model import Model
from modekit.core.predictions import Predictions, predict_rows
from modekit.core.scores import Floats
from modekit.core.signature import signatures


@dataclass(frozen=True)
class Observation:
    """A sample of the readable ones among a site's `images`, and a model's answers on it.

    `unlisted` are the folders that could not be read, and `unsupported` counts the images in
    formats that are not read.
    """

    site: str
    images: int
    paths: list[str]
    signatures: Floats
    predictions: Predictions
    digests: list[int] = field(default_factory=list)
    unlisted: list[str] = field(default_factory=list)
    unsupported: int = 0

    @property
    def unread(self) -> float:
        """The share of the site's images that cannot be read."""
        readable = len(self.paths) / (len(self.paths) + len(self.predictions.failures))
        return 1 - readable * self.images / (self.images + self.unsupported)


def observe(model: Model, site: Site) -> Observation:
    rows, dataset, styles, digests = site.order[:SAMPLE], site.dataset, [], list[int]()

    def inspect(images: Pixels) -> None:
        styles.append(signatures(images))
        digests.extend(map(digest, images))

    title = f"Reading {site.name}"
    found = predict_rows(model, dataset, rows, title, keep_probabilities=True, inspect=inspect)
    require_enough(len(found), f"{len(found)} of {len(rows)} images of {site.name} can be read")
    return Observation(
        site=site.name,
        images=len(dataset),
        paths=[dataset.path(row) for row in found.rows],
        signatures=np.concatenate(styles),
        predictions=found,
        digests=digests,
        unlisted=[problem.path for problem in dataset.problems if problem.kind == "unreadable"],
        unsupported=dataset.unsupported,
    )
