"""From a run on disk to a model."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from pydantic import ValidationError
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from modekit.core.card import Card
from modekit.core.errors import InputError, explain
from modekit.core.files import StrPath
from modekit.core.images import Pixels
from modekit.core.model import Probabilities
from modekit.core.run import Run, open_run
from modekit.train.data.augment import to_float
from modekit.train.engine.method import Method, Setup
from modekit.train.hardware import choose_device
from modekit.train.methods import METHODS, find_method
from modekit.train.methods.erm import ERM
from modekit.train.methods.mode import Mode
from modekit.train.models.backbones import reading_weights
from modekit.train.settings import Settings
from modekit.train.styles.explorer import Explorer
from modekit.train.styles.mechanism import StyleMechanism

NEEDS_CODE = "needs_code"
_MECHANISM = "explorer.mechanism."


class Plain(ERM):
    """Stands in for a method from outside the project, whose code a run must not bring in."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(replace(setup, settings=setup.settings.model_copy(update={"options": {}})))

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        self.load_state_dict({k: v for k, v in weights.items() if k in self.state_dict()})


@dataclass(frozen=True)
class TrainedModel:
    """A finished run's kept checkpoint, in float32. Its interface is `card` and `probabilities`."""

    card: Card
    run: Run
    settings: Settings
    method: Method
    missing_mechanism: str | None = None

    @property
    def device(self) -> torch.device:
        return self.method.classifier.mean.device

    def tensor(self, images: Pixels) -> Tensor:
        return to_float(torch.tensor(images, device=self.device))

    def logits(self, images: Tensor) -> Tensor:
        return self.method.classifier.forward(images) / self.card.temperature

    @torch.no_grad()
    def probabilities(self, images: Pixels) -> Probabilities:
        if not len(images):
            return np.empty((0, len(self.card.classes)), np.float32)
        return self.logits(self.tensor(images)).softmax(dim=1).cpu().numpy()

    def explorer(self) -> Explorer | None:
        """The run's search, if its method has one."""
        if self.missing_mechanism:
            raise InputError(
                f"{self.run.path} was trained with the mechanism {self.missing_mechanism}, which "
                "a run cannot hold. Pass it from Python: load_run(run, mechanism=...)."
            )
        return self.method.explorer if isinstance(self.method, Mode) else None


def stored_settings(run: Run) -> Settings:
    try:
        return Settings.model_validate(run.manifest()["settings"])
    except ValidationError as error:
        raise InputError(f"{run / Run.MANIFEST} is damaged: {explain(error)}.") from error


def load_run(
    run: StrPath | None = None,
    *,
    device: str = "auto",
    mechanism: StyleMechanism | None = None,
    method: str | type[Method] | None = None,
) -> TrainedModel:
    """Open a run, by default the newest under `runs/`. No code from it is run.

    `mechanism` and `method` are the user's own that trained it, where those are needed.
    """
    opened, chosen = open_run(run), choose_device(device)
    card, settings = opened.card(), stored_settings(opened)
    setup = Setup(settings, card.size, len(card.classes), len(card.sources), False, mechanism)
    with torch.random.fork_rng(devices=[]):
        built = _method_class(opened, settings, method)(setup)
    missing = opened.manifest().get("mechanism") if mechanism is None else None
    with reading_weights(opened / Run.WEIGHTS):
        weights = load_file(opened / Run.WEIGHTS)
        if missing:  # the classifier stands without the mechanism that trained it
            weights = {k: v for k, v in weights.items() if not k.startswith(_MECHANISM)}
            weights |= {k: v for k, v in built.state_dict().items() if k.startswith(_MECHANISM)}
        if isinstance(built, Plain):
            built.load_weights(weights)
        else:
            built.load_state_dict(weights)
    return TrainedModel(card, opened, settings, built.to(chosen).eval(), missing)


def _method_class(run: Run, settings: Settings, given: str | type[Method] | None) -> type[Method]:
    if settings.method in METHODS:
        return METHODS[settings.method]
    if given is not None:
        return find_method(given) if isinstance(given, str) else given
    with reading_weights(run / Run.WEIGHTS), safe_open(run / Run.WEIGHTS, "pt") as file:
        note = json.loads((file.metadata() or {}).get("modekit", "{}"))
    if NEEDS_CODE not in note:  # only a built-in method leaves none
        raise InputError(
            f"Unknown method '{settings.method}' in {run.path}. A later modekit may have it."
        )
    if note[NEEDS_CODE]:
        raise InputError(
            f"{run.path} was trained with {settings.method}, which changes the network, and a run "
            "holds no code. Name the method again: 'modekit export --method NAME', or "
            "load_run(run, method=...) in Python. The ONNX file then needs none."
        )
    return Plain
