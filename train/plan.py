"""Settling what the user left open: the domains, the size and the length."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from modekit.core.console import log
from modekit.core.data.dataset import DomainDataset, name_key
from modekit.core.data.index import index_dataset
from modekit.core.errors import InputError, listing
from modekit.core.files import StrPath
from modekit.train.models.backbones import is_transformer, small_side
from modekit.train.models.classifier import batch_norms
from modekit.train.settings import OptimizerSettings, Settings

_CPU_STEPS = 500  # MODE-F on ResNet-18 at 96 pixels then fits in half an hour of two cores
_MOST_EPOCHS = 30
_TRANSFORMER_RATE = 2e-5


@dataclass(frozen=True)
class Domains:
    sources: DomainDataset
    target: DomainDataset | None


def index_for(settings: Settings, data: StrPath) -> DomainDataset:
    options = settings.data
    return index_dataset(
        data, layout=options.layout, lists=options.lists, group_by=options.group_by
    )


def choose_domains(dataset: DomainDataset, settings: Settings) -> Domains:
    for problem in dataset.problems:
        unlabelled = problem.kind == "unlabelled" and Path(problem.path).name == settings.target
        if unlabelled and settings.target not in dataset.domain_names:
            raise InputError(
                f"{problem.path} has no class folders, so it cannot be scored. Train without "
                "--target, and then judge it with 'modekit bound --target FOLDER'."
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
        return Domains(sources, None)

    held_out = dataset.only([target])
    shared = {name_key(name) for name in sources.classes} & set(map(name_key, held_out.classes))
    if not shared:
        raise InputError(
            f"The target {target} ({listing(held_out.classes, 5)}) has no class in common with "
            f"the sources ({listing(sources.classes, 5)})."
        )
    return Domains(sources, held_out)


def choose_size(settings: Settings, device: torch.device) -> tuple[int, int]:
    side = small_side(settings.backbone) or (224 if device.type == "cuda" else 96)
    return settings.size or (side, side)


def choose_length(
    settings: Settings, per_epoch: int, device: torch.device
) -> tuple[int | None, int]:
    """The epochs, unless the length is given in steps, and the steps."""
    if settings.steps:
        return None, settings.steps
    fitting = _MOST_EPOCHS if device.type == "cuda" else round(_CPU_STEPS / per_epoch)
    epochs = settings.epochs or max(1, min(_MOST_EPOCHS, fitting))
    return epochs, epochs * per_epoch


def choose_optimizer(settings: Settings, backbone: nn.Module) -> OptimizerSettings:
    """A pretrained transformer forgets what it knew at the rates that suit a ResNet."""
    optimizer = settings.optimizer
    if optimizer.backbone_factor or not (_start(settings) and is_transformer(backbone)):
        return optimizer
    factor = min(1, _TRANSFORMER_RATE / optimizer.lr) if optimizer.name != "sgd" else 1
    return optimizer.model_copy(update={"backbone_factor": factor})


def warn_of_empty_statistics(settings: Settings, backbone: nn.Module) -> None:
    if settings.model.freeze_batch_norm and not _start(settings) and any(batch_norms(backbone)):
        log.warning(
            "The batch-norm statistics are frozen before any were learned, so nothing is "
            "normalised. From scratch, add --set model.freeze_batch_norm=false"
        )


def _start(settings: Settings) -> str | None:
    """Where the backbone's first weights come from, unless they are random."""
    downloads = settings.model.pretrained and not small_side(settings.backbone)
    return settings.init or settings.model.weights or ("pretrained weights" if downloads else None)


def describe(settings: Settings, steps: int, batch_size: int, device: str, out: Path) -> None:
    assert settings.size
    model, optimizer = settings.model, settings.optimizer
    start = _start(settings) or "scratch"
    length = f"{settings.epochs} epochs, " if settings.epochs else ""
    log.info("Method: %s on %s, from %s", settings.method, settings.backbone, start)
    log.info("Size: %dx%d (%s), on %s", *settings.size, settings.fit, device)
    log.info(
        "Length: %s%d steps of %d images; %s at %g, %s",
        *(length, steps, batch_size, optimizer.name, optimizer.lr, optimizer.schedule),
    )
    if model.freeze_backbone:
        log.info("The backbone is frozen")
    elif optimizer.backbone_factor:
        log.info("The backbone learns at %g", optimizer.backbone_factor * optimizer.lr)
    used = (
        f"{name}={value}".lower()
        for name, value in settings.augment
        if value and (name, value) != ("crop", 1)
    )
    log.info("Augmentation: %s", listing(used) or "none")
    log.info("Run: %s", out)
