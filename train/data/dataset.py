"""A data set that is indexed once and passed on, and its division into sources and a target."""

import json
from dataclasses import dataclass
from pathlib import Path

from modekit.core.console import log
from modekit.core.data.dataset import DomainDataset, name_key
from modekit.core.data.index import Data, index_dataset, place_of
from modekit.core.errors import InputError, listing
from modekit.core.files import write_text
from modekit.core.images import Frame
from modekit.core.lineage import Lineage
from modekit.core.run import Run
from modekit.train.config.settings import DataSettings, Settings
from modekit.train.data.cache import Keep, Shard, cache_folder, load_shard
from modekit.train.data.sources import Sources, load_sources

_READING = {"layout", "lists", "group_by", "columns", "encoding"}
_MOST_SCRATCH_BYTES = 2**32


@dataclass(frozen=True)
class Domains:
    """`with_tests` is `sources` and their test splits, which are only checked."""

    sources: DomainDataset
    target: DomainDataset | None
    with_tests: DomainDataset


class Dataset:
    """The `index` of the data at `place`, which is None for a DataFrame.

    However many runs it serves, it decodes each domain once for each size.
    """

    def __init__(self, data: Data, options: DataSettings) -> None:
        self.place, self._data = place_of(data), data
        self._reading = options.model_dump(include=_READING)
        stored = self.place and self.place.name == Run.TABLE and Run(self.place.parent).started
        self.index = index_dataset(data, **{} if stored else self._reading)
        self._shards: dict[tuple[str, Frame, Keep], Shard] = {}
        log.info("Layout: %s", self.index.layout)

    @classmethod
    def of(cls, data: "Data | Dataset", options: DataSettings) -> "Dataset":
        if not isinstance(data, Dataset):
            return cls(data, options)
        same = data._reading == options.model_dump(include=_READING)
        return data if same else cls(data._data, options)

    def domains(self, settings: Settings) -> Domains:
        return _choose_domains(self.index, settings)

    def sources(
        self, settings: Settings, stores: bool = True, seen: Lineage | None = None
    ) -> Sources:
        """Unless it `stores` the pixels, no step will draw from them, and the cache gets none."""
        frame, cache = settings.frame, cache_folder(settings.data.cache)
        fits = 3 * frame.size[0] * frame.size[1] * len(self.index) <= _MOST_SCRATCH_BYTES

        def read(name: str, paths: list[str], keep: Keep) -> Shard:
            if (name, frame, keep) not in self._shards:
                self._shards[name, frame, keep] = load_shard(name, paths, frame, cache, keep)
            return self._shards[name, frame, keep]

        keep: Keep = "stored" if stores else "scratch" if fits else "none"
        found = load_sources(
            self.domains(settings).with_tests, settings, read, keep, seen or Lineage()
        )
        log.info(
            "Sources: %s; %d classes, %d training and %d validation images",
            listing(found.dataset.domain_names),
            *(len(found.dataset.classes), len(found.training), len(found.validation)),
        )
        log.info("Classes: %s", listing(found.dataset.classes, 100))
        return found

    def place_for(self, run: Run) -> Path:
        """Where the run finds it again. A DataFrame is written into the run."""
        if self.place is None:
            rows = (
                {"path": e.file, "label": e.label, "domain": e.domain, "group": e.group}
                | {"split": str(e.split) if e.split else ""}
                for e in self.index.entries
            )
            write_text(run / Run.TABLE, "".join(json.dumps(row) + "\n" for row in rows))
        return (self.place or run / Run.TABLE).resolve()


def _choose_domains(dataset: DomainDataset, settings: Settings) -> Domains:
    for problem in dataset.problems:
        unlabelled = problem.kind == "unlabelled" and Path(problem.path).name == settings.target
        if unlabelled and settings.target not in dataset.domain_names:
            raise InputError(
                f"{problem.path} has no class folders, so it cannot be scored. Train without "
                "--target, and then judge it with 'modekit diagnose --target FOLDER'."
            )
    target = None if settings.target is None else dataset.find_domain(settings.target)
    names = [name for name in dataset.domain_names if name != target]
    if settings.sources:
        names = sorted({dataset.find_domain(name) for name in settings.sources})
    if target in names:
        raise InputError(f"{target} is the target, so it cannot be among the --sources.")
    if not names:
        raise InputError(f"{target} is the only domain. Leave out --target to train on it.")
    whole = dataset.only(names)
    sources = whole.for_training()
    if empty := [name for name in names if name not in sources.domain_names]:
        raise InputError(f"{listing(empty)} has only test images. Leave it out with --sources.")
    if target is None:
        return Domains(sources, None, whole)

    held_out = dataset.only([target])
    shared = {name_key(name) for name in sources.classes} & set(map(name_key, held_out.classes))
    if not shared:
        raise InputError(
            f"The target {target} ({listing(held_out.classes, 5)}) has no class in common with "
            f"the sources ({listing(sources.classes, 5)})."
        )
    return Domains(sources, held_out, whole)
