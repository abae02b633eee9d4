"""Settling what the user left open: the recipe, the size, the length and the learning rates."""

import json
from dataclasses import asdict

import torch
from torch import nn

from modekit.train.config.layers import gather
from modekit.train.config.settings import Flat, OptimizerSettings, Settings
from modekit.train.hardware.devices import choose_device
from modekit.train.methods.registry import resolve
from modekit.train.models.backbones import first_weights, is_transformer, small_side
from modekit.train.models.joined import member_names
from modekit.train.models.pretrained import find_blueprint, is_registered

_CPU_STEPS = 500  # MODE-F on ResNet-18 at 96 pixels then fits in half an hour of two cores
_MOST_EPOCHS = 30
_TRANSFORMER_LR = 2e-5


def with_recipe(given: Flat) -> Flat:
    """With no method named, the preset `cpu` holds for the network and device that it is for."""
    settings, usual = resolve(given), Settings()
    applies = (
        "method" not in given
        and (settings.method, settings.backbone) == (usual.method, usual.backbone)
        and first_weights(settings) == first_weights(usual)
        and not settings.options["consistency"]
        and choose_device(settings.device).type == "cpu"
    )
    return gather("cpu", None, given | {"method": settings.method}) if applies else given


def with_size(settings: Settings, device: torch.device) -> Settings:
    side = small_side(settings.backbone) or (224 if device.type == "cuda" else 96)
    return settings.model_copy(update={"size": settings.size or (side, side)})


def with_blueprint(settings: Settings) -> Settings:
    """A run keeps a `config.json` from the hub or from a folder, so that it opens without them."""
    names = [name for name in member_names(settings.backbone) if not is_registered(name)]
    if not names or settings.model.blueprint:
        return settings
    blueprints = json.dumps({name: asdict(find_blueprint(name)) for name in names})
    model = settings.model.model_copy(update={"blueprint": blueprints})
    return settings.model_copy(update={"model": model})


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
    if optimizer.backbone_factor or not (first_weights(settings) and is_transformer(backbone)):
        return optimizer
    factor = min(1, _TRANSFORMER_LR / optimizer.lr) if optimizer.name != "sgd" else 1
    return optimizer.model_copy(update={"backbone_factor": factor})
