"""A site's images, divided into those to learn from and those that check the result."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from modekit.core.console import log
from modekit.core.data.dataset import DomainDataset
from modekit.core.data.site import Site, require_enough
from modekit.core.images import Frame
from modekit.core.labelling.read import SiteLabels
from modekit.core.scores import UNLABELLED, Integers
from modekit.train.data.cache import Shard, load_shard

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 200
_LABELLED_SHARE, _MOST_REPEATS = 0.25, 8


@dataclass(frozen=True)
class SiteImages:
    """The readable images of a sample. `labels` come from `--labels`, never from the folders.

    `learned` and `held_out` are rows of `dataset`, and each has half of the labels.
    """

    name: str
    dataset: DomainDataset
    shard: Shard
    labels: Integers
    learned: Integers
    held_out: Integers

    def labelled(self, rows: Integers) -> Integers:
        return rows[self.labels[rows] != UNLABELLED]

    def draws(self) -> Integers:
        """The rows to learn from, with few labelled ones repeated so that they count."""
        labelled = self.labelled(self.learned)
        repeats = _LABELLED_SHARE * len(self.learned) // max(1, len(labelled))
        return np.concatenate([self.learned, *[labelled] * int(min(repeats, _MOST_REPEATS))])


def read_site(
    site: Site, given: SiteLabels | None, frame: Frame, most: int, cache: Path | None, keep: bool
) -> SiteImages:
    """With `keep`, the pixels stay at hand."""
    labels = np.full(len(site.dataset), UNLABELLED)
    if given:
        labels[given.rows] = given.labels
    wanted = labels != UNLABELLED
    wanted[site.order[: most + _MOST_HELD_OUT]] = True
    dataset, labels = site.dataset.where(wanted), labels[wanted]
    paths = [dataset.path(row) for row in range(len(dataset))]
    shard = load_shard(f"the site {site.name}", paths, frame, cache, keep)
    if shard.failures:
        row, cause = next(iter(shard.failures.items()))
        log.warning(
            "%d images cannot be read, such as %s: %s", len(shard.failures), paths[row], cause
        )

    # By the pixels, so that names sway nothing, and no copy of a held-out image is learned.
    by_label = np.argsort(labels == UNLABELLED, kind="stable")
    digests, firsts = np.unique(shard.digests[by_label], return_index=True)
    rows = by_label[firsts[digests != 0]]
    require_enough(len(rows), f"{site.name} has {len(rows)} different images that can be read")
    labelled, others = rows[labels[rows] != UNLABELLED], rows[labels[rows] == UNLABELLED]
    spare = max(min(_MOST_HELD_OUT, int(_HELD_OUT_SHARE * len(others))), len(others) - most)
    learned, held_out = (
        np.concatenate(parts)
        for parts in ([labelled[1::2], others[spare:]], [labelled[::2], others[:spare]])
    )
    log.info(
        "Site: %s; %d images to learn from, and %d held out",
        site.name,
        *map(len, (learned, held_out)),
    )
    return SiteImages(site.name, dataset, shard, labels, learned, held_out)
