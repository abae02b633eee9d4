"""Runs of earlier formats, in today's terms. Their files stay as they are."""

from collections.abc import Collection, Mapping
from typing import Any

import timm

from modekit.core.run import Manifest
from modekit.train.config.settings import Settings
from modekit.train.models.classifier import Classifier
from modekit.train.models.pretrained import find_blueprint, timm_name
from modekit.train.runs.description import (
    Description,
    InsertedModule,
    StoredExplorer,
    search_options,
)

_INSERTED = {
    "ccfp": ("learned-perturbation", ("stem", "pool", "stage1", "stage2", "stage3")),
    "cnsn": ("cross-self-norm", ("stage1", "stage2", "stage3", "stage4")),
}
_MECHANISM_WITH_WEIGHT = {
    "explorer.mechanism.centre": "fourier",
    "explorer.mechanism.encoder.stem.0.weight": "adain",
    "explorer.mechanism.encoder.layers.0.weight": "adain-vgg",
}


def with_activation_of_its_time(settings: Settings) -> Settings:
    """A run from before `model.quick_gelu` trained OpenAI's CLIP under GELU, and needs that."""
    if "quick_gelu" in settings.model.model_fields_set or not lacked_quick_gelu(settings.backbone):
        return settings
    model = settings.model.model_copy(update={"quick_gelu": False})
    return settings.model_copy(update={"model": model})


def lacked_quick_gelu(backbone: str) -> bool:
    return timm.is_model(timm_name(backbone)) and find_blueprint(backbone).needs_quick_gelu


def describe_format_1(
    manifest: Manifest,
    settings: Settings,
    classifier: Classifier,
    weights: Collection[str],
    note: Mapping[str, Any],
) -> Description:
    """Format 1 kept the whole method, so the method's name and those of its weights tell all."""
    description = Description(needs_code=note.get("needs_code", False))
    if settings.method in _INSERTED:
        kind, names = _INSERTED[settings.method]
        points = classifier.find_points(names)[: settings.options.get("modules")]
        description.inserted = [InsertedModule(kind=kind, point=point) for point in points]
    if {"explorer.fixed", "log_weights"} <= set(weights):  # MODE, or a subclass of it
        found = (kind for name, kind in _MECHANISM_WITH_WEIGHT.items() if name in weights)
        description.explorer = StoredExplorer(
            mechanism=None if manifest.mechanism else next(found, None),
            search=search_options(settings.options),
            beta=settings.options["beta"],
        )
    return description
