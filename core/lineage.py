"""The images that a model, its parents and its teachers learned from. They guard every score."""

from dataclasses import dataclass
from enum import IntFlag
from math import sqrt
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from modekit.core.card import CHECKSUM_DIGITS, Card, Hex
from modekit.core.data.names import domain_key
from modekit.core.files import StrPath, write_json
from modekit.core.images import Frame
from modekit.core.loading import Keys, from_hex, keys_of
from modekit.core.model import Model, as_model, is_onnx
from modekit.core.run import Run, open_run, run_of

Mask = NDArray[np.bool_]


class Use(IntFlag):
    LEARNED = 1  # with its label
    VALIDATED = 2
    UNLABELLED = 4
    LABELLED = LEARNED | VALIDATED
    ANY = LABELLED | UNLABELLED


@dataclass(frozen=True)
class Images:
    """One run's source images, or those of a `site` that it was adapted to, and the `uses` of each.

    A file is known by its id. A copy with other bytes is known by the digest of its pixels in
    the `frame`, and so is every image of a run of format 1 or 2. A card has only checksums.
    """

    frame: Frame
    ids: tuple[Hex, ...]
    digests: tuple[Hex, ...]
    uses: tuple[int, ...]
    site: str | None = None

    def find(self, keys: Keys, frame: Frame, use: Use) -> Mask:
        """Which of the images are among those with this `use`. The `keys` are for `frame`."""
        used, ids = (np.array(self.uses, int) & use) > 0, from_hex(self.ids)
        if not used.any():
            return np.zeros(len(keys), bool)
        digests, listed = keys["digest"].copy(), from_hex(self.digests)
        if frame != self.frame:
            other = ~np.isin(keys["id"], ids)
            digests[other] = keys_of(keys["path"][other], self.frame)["digest"]
        if len(self.digests[0]) == CHECKSUM_DIGITS:
            # One match may be chance. Only many show that these are the site's images.
            count, values = len(np.unique(digests)), 16**CHECKSUM_DIGITS
            hits = np.isin(np.unique(digests) % values, listed).sum()
            chance = count * len(listed) / values
            if hits < min(max(2, count), chance + 5 * sqrt(chance) + 3):
                return np.zeros(len(keys), bool)
            digests %= values
        return np.isin(keys["id"], ids[used] if len(ids) else ids) | np.isin(digests, listed[used])


@dataclass(frozen=True)
class Lineage:
    """`names` are those of domains and sites whose images are not listed, as in an ONNX file."""

    parts: tuple[Images, ...] = ()
    names: tuple[str, ...] = ()

    def __add__(self, other: "Lineage") -> "Lineage":
        parts, names = self.parts + other.parts, self.names + other.names
        return Lineage(tuple(dict.fromkeys(parts)), tuple(dict.fromkeys(names)))

    def __bool__(self) -> bool:
        return bool(self.parts or self.names)

    def has_seen(self, keys: Keys, frame: Frame, use: Use = Use.LABELLED) -> Mask:
        """By default, which images were trained or validated on with their labels."""
        found = [part.find(keys, frame, use) for part in self.parts]
        return np.any([np.zeros(len(keys), bool), *found], axis=0) & (keys["digest"] != 0)

    def has_name(self, domain: str) -> bool:
        return domain_key(domain) in map(domain_key, self.names)

    def was_adapted_to(self, keys: Keys, frame: Frame) -> bool:
        """A few images in common, such as blank frames, do not make it the same site."""
        sites = Lineage(tuple(part for part in self.parts if part.site is not None))
        return len(np.unique(keys["digest"][sites.has_seen(keys, frame, Use.ANY)])) > 3

    def store(self, run: Run) -> None:
        """As what the run has seen beside its own sources."""
        write_json(run / Run.LINEAGE, TypeAdapter(Lineage).dump_python(self), indent=None)

    @classmethod
    def of(cls, model: Model) -> "Lineage":
        """Of a loaded run or an ONNX file."""
        run = run_of(model)
        return cls.of_run(run) if run else cls.of_card(model.card)

    @classmethod
    def of_card(cls, card: Card) -> "Lineage":
        return cls((), tuple(card.sources)) + _inherited_by(card)

    @classmethod
    def at(cls, path: StrPath) -> "Lineage":
        return cls.of(as_model(path, "cpu")) if is_onnx(path) else cls.of_run(open_run(path))

    @classmethod
    def of_run(cls, run: Run, frame: Frame | None = None) -> "Lineage":
        """One that has no card yet needs its `frame`."""
        if not (run / Run.SPLIT).is_file():
            return cls.of_card(run.card())
        split = run.split()
        uses = np.full(len(split.files), Use.LEARNED)
        uses[split.validation] = Use.VALIDATED
        own = Images(
            frame or run.card().frame, tuple(split.ids), tuple(split.digests), tuple(uses.tolist())
        )
        return cls((own,)) + cls.inherited(run)

    @classmethod
    def inherited(cls, run: Run) -> "Lineage":
        """Runs of formats 1 and 2 stored none, so their parents and teachers are looked for."""
        if (run / Run.LINEAGE).is_file():
            return run.read(Run.LINEAGE, Lineage)
        manifest, found = run.manifest(), _inherited_by(run.card()) if run.finished else cls()
        named = [manifest.settings.get(key) for key in ("init", "teacher")]
        for place in map(Path, filter(None, [*named, (manifest.adapt or {}).get("teacher")])):
            places = (Run(place), Run(run.path.parent / place.name))
            other = next((each for each in places if each.finished), run)
            if not other.path.samefile(run.path):
                found += cls.of_run(other)
        return found


def _inherited_by(card: Card) -> Lineage:
    parts = []
    for each in card.adapted:
        uses = dict.fromkeys(each.sample, Use.UNLABELLED) | dict.fromkeys(
            each.labelled, Use.LEARNED
        )
        parts.append(Images(card.frame, (), tuple(uses), tuple(map(int, uses.values())), each.site))
    sources = (name for teacher in card.teachers for name in teacher.sources)
    return Lineage(tuple(parts), (*sources, *card.unlisted_sites))
