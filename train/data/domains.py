"""Dividing a data set into the sources and the target."""

from dataclasses import dataclass
from pathlib import Path

from modekit.core.console import log
from modekit.core.data.dataset import DomainDataset, name_key
from modekit.core.data.index import index_dataset
from modekit.core.errors import InputError, listing
from modekit.core.files import StrPath
from modekit.train.config.settings import Settings
from modekit.train.data.sources import Sources, load_sources


@dataclass(frozen=True)
class Domains:
    """`with_tests` is `sources` and their test splits, which are only checked."""

    sources: DomainDataset
    target: DomainDataset | None
    with_tests: DomainDataset


def index_for(settings: Settings, data: StrPath) -> DomainDataset:
    options = settings.data
    return index_dataset(
        data,
        layout=options.layout,
        lists=options.lists,
        group_by=options.group_by,
        columns=options.columns,
        encoding=options.encoding,
    )


def read_sources(
    data: StrPath, settings: Settings, keep_pixels: bool = True
) -> tuple[Domains, Sources]:
    """Without `keep_pixels` no step will draw from the images, so none is stored or mirrored."""
    dataset = index_for(settings, data)
    log.info("Layout: %s", dataset.layout)
    domains = choose_domains(dataset, settings)
    sources = load_sources(
        domains.with_tests,
        settings.frame,
        settings.data,
        settings.seed,
        settings.augment.flip and keep_pixels,
        keep_pixels,
    )
    log.info(
        "Sources: %s; %d classes, %d training and %d validation images",
        listing(sources.dataset.domain_names),
        *(len(sources.dataset.classes), len(sources.training), len(sources.validation)),
    )
    log.info("Classes: %s", listing(sources.dataset.classes, 100))
    return domains, sources


def choose_domains(dataset: DomainDataset, settings: Settings) -> Domains:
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
    if len(sources) < len(whole):
        log.info("%d source images are in a test split, and unused", len(whole) - len(sources))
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
