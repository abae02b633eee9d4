"""A data set that is indexed once and passed on, and its division into sources and a target."""

import json
from copy import copy
from dataclasses import dataclass
from pathlib import Path

from modekit.core.console import log
from modekit.core.data.dataset import DomainDataset, Entry, Problem, Split, name_key
from modekit.core.data.index import Data, index_dataset, place_of
from modekit.core.errors import InputError, listing
from modekit.core.files import write_text
from modekit.core.lineage import Lineage
from modekit.core.run import Run
from modekit.train.config.settings import DataSettings, Settings
from modekit.train.data.cache import Keep, cache_folder
from modekit.train.data.copies import Reader, Shards, copies_among
from modekit.train.data.sources import Sources, load_sources

READING = {"layout", "lists", "group_by", "columns", "classes", "encoding"}
_MOST_SCRATCH_BYTES = 2**32


@dataclass(frozen=True)
class Domains:
    """`with_tests` is `sources` and their test splits, which are only checked."""

    sources: DomainDataset
    target: DomainDataset | None
    with_tests: DomainDataset


class Dataset:
    """The `index` of the data at `place`, which is None for a DataFrame or a ready index.

    However many runs it serves, it decodes each domain once for each size.
    """

    def __init__(self, data: Data | DomainDataset, options: DataSettings) -> None:
        self._data, self._reading = data, options.model_dump(include=READING)
        self._shards: Shards = {}
        self._settled, self._reported = False, set[Problem]()
        self._described: object = None
        if isinstance(data, DomainDataset):
            self.place, self.index = None, data
            return
        self.place = place_of(data)
        stored = self.place and self.place.name == Run.TABLE and Run(self.place.parent).started
        self.index = index_dataset(data, **{} if stored else self._reading)
        log.info("Layout: %s", self.index.layout)

    @classmethod
    def of(cls, data: "Data | Dataset", options: DataSettings) -> "Dataset":
        if not isinstance(data, Dataset):
            return cls(data, options)
        same = data._reading == options.model_dump(include=READING)
        return data if same else cls(data._data, options)

    def as_begun(self, run: Run) -> "Dataset":
        """With the images that a run of format 1 or 2 learns from, and that are now left out."""
        if not (run / Run.SPLIT).is_file() or (record := run.split()).ids:
            return self
        entries = {entry.file: entry for entry in self.index.entries}
        for file, label, domain in zip(record.files, record.labels, record.domains, strict=True):
            if file in entries or (self.index.root / file).is_file():
                own = entries.get(file) or Entry(
                    file, record.classes[label], record.domain_names[domain]
                )
                entries[file] = own._replace(split=Split.NONE) if own.split == Split.TEST else own
        begun = copy(self)
        begun.index = DomainDataset.of(
            self.index.root, self.index.layout, entries.values(), self.index.problems
        )
        return begun

    def domains(self, settings: Settings) -> Domains:
        return _choose_domains(self.index, settings)

    def sources(
        self,
        settings: Settings,
        stores: bool = True,
        seen: Lineage | None = None,
        asks: bool = True,
    ) -> Sources:
        """Unless it `stores` the pixels, no step will draw from them, and the cache gets none.

        The first call `asks` about doubtful data. A run that has begun cannot take the answer.
        """
        height, width = settings.frame.size
        fits = 3 * height * width * len(self.index) <= _MOST_SCRATCH_BYTES
        keep: Keep = "stored" if stores else "scratch" if fits else "none"
        whole, read = self.domains(settings).with_tests, self._reader(settings)
        found = load_sources(
            whole,
            settings,
            read,
            keep,
            seen or Lineage(),
            asks and not self._settled,
            self._reported,
        )
        self._settled = True
        counts = len(found.dataset.classes), len(found.training), len(found.validation)
        if self._described != (described := (listing(found.dataset.domain_names), *counts)):
            log.info("Sources: %s; %d classes, %d training and %d validation images", *described)
            log.info("Classes: %s", listing(found.dataset.classes, 100))
        self._described = described
        return found

    def copies(self, settings: Settings, sources: Sources) -> Lineage:
        """The test images that a model of these `sources` has as good as seen."""
        domains = self.domains(settings)
        tests = domains.with_tests.where(domains.with_tests.splits == Split.TEST)
        parts = [tests, domains.target.for_testing()] if domains.target else [tests]
        known = sources.dataset, sources.keys, sources.pixels.thumbnails()
        return copies_among(parts, *known, self._reader(settings), settings.data.near_copies)

    def _reader(self, settings: Settings) -> Reader:
        return Reader(settings.frame, cache_folder(settings.data.cache), self._shards)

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
