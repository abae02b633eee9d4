"""From a run on disk to a model."""

from dataclasses import dataclass

import numpy as np
import torch
from pydantic import ValidationError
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
from modekit.train.methods import find_method
from modekit.train.methods.mode import Mode
from modekit.train.models.backbones import reading_weights
from modekit.train.settings import Settings
from modekit.train.styles.explorer import Explorer
from modekit.train.styles.mechanism import StyleMechanism

_MECHANISM = "explorer.mechanism."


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
    run: StrPath | None = None, *, device: str = "auto", mechanism: StyleMechanism | None = None
) -> TrainedModel:
    """Open a run, by default the newest under `runs/`. No code from it is run."""
    opened = open_run(run)
    return load_model(opened, choose_device(device), mechanism)


def load_model(run: Run, device: torch.device, mechanism: StyleMechanism | None) -> TrainedModel:
    card, settings = run.card(), stored_settings(run)
    setup = Setup(settings, card.size, len(card.classes), len(card.sources), False, mechanism)
    with torch.random.fork_rng(devices=[]):
        method = find_method(settings.method)(setup)
    missing = run.manifest().get("mechanism") if mechanism is None else None
    with reading_weights(run / Run.WEIGHTS):
        weights = load_file(run / Run.WEIGHTS)
        if missing:  # the classifier stands without the mechanism that trained it
            weights = {k: v for k, v in weights.items() if not k.startswith(_MECHANISM)}
            weights |= {k: v for k, v in method.state_dict().items() if k.startswith(_MECHANISM)}
        method.load_state_dict(weights)
    return TrainedModel(card, run, settings, method.to(device).eval(), missing)
