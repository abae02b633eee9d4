"""A site's images, divided into those to learn from and those that check the result."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from modekit.core.console import log
from modekit.core.data.dataset import DomainDataset
from modekit.core.data.site import SAMPLE, Site, require_enough
from modekit.core.images import Frame
from modekit.core.labelling.read import SiteLabels
from modekit.core.lineage import Images, Lineage, Mask, Use
from modekit.core.loading import to_hex
from modekit.core.scores import UNLABELLED, Integers
from modekit.train.data.cache import Keep, Shard, load_shard

_LEAST_IMAGES = 20
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 200
_LABELLED_SHARE, _MOST_REPEATS = 0.25, 8


@dataclass(frozen=True)
class SiteImages:
    """The readable images of a sample. `labels` come from `--labels`, never from the folders.

    `rows` of `dataset` are its different images. Training divides them into `learned` and
    `held_out`. The latter has half of the labels, and none that a parent or a teacher has seen.
    `sample` are the rows that a diagnosis reads. `drawn` and `skipped` are as in `SiteLabels`.
    """

    name: str
    dataset: DomainDataset
    shard: Shard
    labels: Integers
    learned: Integers
    held_out: Integers
    sample: Integers
    rows: Integers
    drawn: Mask
    skipped: int

    def lineage(self, frame: Frame, learned: Integers) -> Lineage:
        """What a model has seen of them, that has `learned` the labels of some rows."""
        uses = tuple(np.where(np.isin(self.rows, learned), Use.LEARNED, Use.UNLABELLED).tolist())
        ids, digests = (tuple(to_hex(self.shard.keys[self.rows][k])) for k in ("id", "digest"))
        return Lineage((Images(frame, ids, digests, uses, Path(self.name).name),))

    def labelled(self, rows: Integers) -> Integers:
        return rows[self.labels[rows] != UNLABELLED]

    def draws(self) -> Integers:
        """The rows to learn from, with few labelled ones repeated so that they count."""
        labelled = self.labelled(self.learned)
        repeats = _LABELLED_SHARE * len(self.learned) // max(1, len(labelled))
        return np.concatenate([self.learned, *[labelled] * int(min(repeats, _MOST_REPEATS))])


def read_site(
    site: Site,
    given: SiteLabels | None,
    frame: Frame,
    most: int,
    cache: Path | None,
    keep: Keep,
    seen: Lineage,
) -> SiteImages:
    """`seen` is the lineage of the parent and the teacher."""
    labels = np.full(len(site.dataset), UNLABELLED)
    drawn = np.zeros(len(labels), bool)
    if given:
        labels[given.rows], drawn[given.rows] = given.labels, given.drawn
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
    digests, firsts = np.unique(shard.keys["digest"][by_label], return_index=True)
    rows = by_label[firsts[digests != 0]]
    finding = f"{site.name} has {len(rows)} different images that can be read"
    require_enough(len(rows), _LEAST_IMAGES, finding)
    labelled, others = rows[labels[rows] != UNLABELLED], rows[labels[rows] == UNLABELLED]
    spare = max(min(_MOST_HELD_OUT, int(_HELD_OUT_SHARE * len(others))), len(others) - most)
    fresh = labelled[~seen.has_seen(shard.keys[labelled], frame)]
    checking = np.concatenate([fresh[::2], fresh[1::2]])[: (len(labelled) + 1) // 2]
    learned = np.concatenate([labelled[~np.isin(labelled, checking)], others[spare:]])
    held_out = np.concatenate([checking, others[:spare]])
    log.info("Site: %s; %d images, %d with a label", site.name, len(rows), len(labelled))
    sample = np.isin(np.flatnonzero(wanted), site.order[:SAMPLE]) & (shard.keys["id"] != 0)
    split = learned, held_out, np.flatnonzero(sample), rows
    return SiteImages(
        site.name, dataset, shard, labels, *split, drawn[wanted], given.skipped if given else 0
    )
