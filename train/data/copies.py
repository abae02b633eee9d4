"""Near copies among a run's images: in its sources, and between those and its test images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from modekit.core.console import log
from modekit.core.data.copies import COARSE, FINE, Thumbnails, find_scenes, fine_frame
from modekit.core.data.dataset import DomainDataset, name_key
from modekit.core.images import Frame
from modekit.core.lineage import Images, Lineage, Use
from modekit.core.loading import Keys, to_hex
from modekit.core.scores import Integers
from modekit.train.data.cache import Keep, Shard, load_shard

Shards = dict[tuple[str, int, Frame, Keep, int], Shard]


@dataclass(frozen=True)
class Reader:
    """Decodes images for a `frame`, unless they are among the `shards` or in the `cache`."""

    frame: Frame
    cache: Path | None
    shards: Shards

    def shard(self, name: str, paths: list[str], keep: Keep) -> Shard:
        return self._load(name, paths, self.frame, keep, COARSE)

    def fine(self, name: str, paths: list[str]) -> Thumbnails:
        return self._load(name, paths, fine_frame(self.frame), "none", FINE).thumbnails

    def _load(self, name: str, paths: list[str], frame: Frame, keep: Keep, side: int) -> Shard:
        if (key := (name, hash(tuple(paths)), frame, keep, side)) not in self.shards:
            self.shards[key] = load_shard(name, paths, frame, self.cache, keep, side)
        return self.shards[key]


def scenes_of(
    parts: Sequence[DomainDataset], keys: Keys, coarse: Thumbnails, read: Reader
) -> Integers:
    """`find_scenes` for the images of all `parts` in turn."""
    classes = sorted({name_key(name) for part in parts for name in part.classes})
    labels = np.concatenate([part.labels_among(classes) for part in parts])
    name = f"look-alikes in {', '.join(name for part in parts for name in part.domain_names)}"

    def fine(rows: Integers) -> Thumbnails:
        return read.fine(f"{name:.80}", keys["path"][rows].tolist())

    return find_scenes(coarse, labels, keys["id"], fine)


def copies_among(
    tests: Sequence[DomainDataset],
    sources: DomainDataset,
    keys: Keys,
    coarse: Thumbnails,
    read: Reader,
    near: bool,
) -> Lineage:
    """Those of the `tests` that share a domain's group with the `sources`, or are `near` copies.

    A run lists them as seen, so that no score counts them. It knows exact copies by itself.
    """
    groups = {(entry.domain, entry.group) for entry in sources.entries if entry.group}
    leaked = np.array([(e.domain, e.group) in groups for part in tests for e in part.entries], bool)
    if not len(leaked) or not (near or leaked.any()):
        return Lineage()
    shards = [shard for part in tests for shard in _shards(part, read)]
    own = np.concatenate([shard.keys for shard in shards])
    if near:
        small = np.concatenate([coarse, *(shard.thumbnails for shard in shards)])
        scenes = scenes_of([sources, *tests], np.concatenate([keys, own]), small, read)
        leaked |= np.isin(scenes[len(keys) :], scenes[: len(keys)])
    found = own[leaked & (own["id"] != 0) & ~np.isin(own["digest"], keys["digest"])]
    if not len(found):
        return Lineage()
    log.warning(
        "%d test images are near copies of source images, or in a group with some, such as %s. "
        "They stay out of this run's scores",
        *(len(found), found["path"][0]),
    )
    ids, digests = (tuple(to_hex(found[field])) for field in ("id", "digest"))
    return Lineage((Images(read.frame, ids, digests, (int(Use.VALIDATED),) * len(found)),))


def _shards(tests: DomainDataset, read: Reader) -> Iterator[Shard]:
    for domain, name in enumerate(tests.domain_names):
        paths = [tests.path(row) for row in np.flatnonzero(tests.domains == domain)]
        yield read.shard(f"{name}'s test split", paths, "none")
