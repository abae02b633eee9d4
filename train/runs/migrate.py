"""Runs of earlier formats, in today's terms. The files of finished ones stay as they are."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import timm
from safetensors import safe_open
from safetensors.torch import load_file

from modekit.core.console import log
from modekit.core.lineage import Lineage
from modekit.core.model import as_model
from modekit.core.run import Manifest, Run
from modekit.train.config.settings import Settings
from modekit.train.engine.state import save_tensors
from modekit.train.hardware import distributed
from modekit.train.models.classifier import Classifier
from modekit.train.models.pretrained import find_blueprint, timm_name
from modekit.train.models.weights import reading_weights
from modekit.train.runs.description import (
    Description,
    InsertedModule,
    StoredExplorer,
    search_options,
)
from modekit.train.runs.folder import teacher_record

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


def without_teacher(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Format 2 had the settings of `train --teacher`."""
    return {k: v for k, v in settings.items() if k.split(".")[0] not in ("teacher", "distillation")}


def drop_teacher(run: Run) -> None:
    """A stopped run of `train --teacher` goes on without it. Its card still names the teacher."""
    manifest, state = run.manifest(), run / Run.STATE
    teacher = manifest.settings.get("teacher")
    distributed.all_gather(None)  # all have read the manifest as it was
    if teacher and distributed.is_main_process():
        log.warning("Training takes no teacher any more, so the run goes on without %s", teacher)
        record = teacher_record(teacher, as_model(teacher, "cpu").card).model_dump(mode="json")
        (Lineage.inherited(run) + Lineage.at(teacher)).store(run)
        if state.exists():
            with reading_weights(state), safe_open(state, "pt") as file:
                tensors, note = load_file(state), json.loads(file.metadata()["modekit"])
            tensors.pop("series/teacher_loss", None)
            save_tensors(state, tensors, note)
        manifest.inherited["teachers"] = [*manifest.inherited.get("teachers", ()), record]
        settings = without_teacher(manifest.settings)
        run.write(Run.MANIFEST, manifest.model_copy(update={"settings": settings}))
    distributed.all_gather(None)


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
