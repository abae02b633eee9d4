"""A learner: anything that makes a model from sources, and knows what that costs."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

import torch

from modekit.core.model import Model
from modekit.core.predictions import Predictions
from modekit.core.run import Run
from modekit.train.config.settings import Flat, Settings
from modekit.train.config.space import Space
from modekit.train.data.sources import Sources
from modekit.train.engine.method import Method
from modekit.train.fit.target import Checkpoint, Target
from modekit.train.hardware.devices import choose_device
from modekit.train.models.joined import member_names
from modekit.train.models.pretrained import find_blueprint, is_registered
from modekit.train.styles.mechanism import StyleMechanism


@dataclass(frozen=True)
class Fitted:
    """The `model` that a run keeps, its predictions on the `validation` images, and the `figures`
    of its result. `seconds` are those of learning alone, and `others` further checkpoints."""

    model: Model
    validation: Predictions
    figures: dict[str, Any]
    seconds: float
    others: list[Checkpoint] = field(default_factory=list)


@dataclass(frozen=True)
class Cost:
    """The seconds for an image in `training` and in `scoring`, and the weights' `bytes`."""

    training: float
    scoring: float
    bytes: int


@dataclass(frozen=True)
class Work:
    """A trial's settings, and the number of images in each source and in what it `scores`."""

    settings: Settings
    sources: Mapping[str, int]
    scores: Mapping[str, int]
    every_checkpoint: bool = False


class Learner(ABC):
    """`prepare` settles what the `settings` leave open. A `temporary` model is only scored."""

    stores_pixels: ClassVar[bool]
    temporary = False

    def __init__(self, settings: Settings, mechanism: StyleMechanism | None = None) -> None:
        self.settings, self.mechanism = _with_blueprint(settings), mechanism
        self.device = choose_device(settings.device)

    @abstractmethod
    def prepare(self, sources: Sources, fresh: bool) -> None:
        """Build all that may fail, before a folder is made. Only a `fresh` run reads weights."""

    @abstractmethod
    def fit(self, run: Run, sources: Sources, target: Target | None) -> Fitted | None:
        """Write the weights and the card. Under torchrun, only the leading process returns them.

        A `target` is given only to record its scores at checkpoints.
        """

    @abstractmethod
    def cost(self, classes: int, domains: int) -> Cost:
        """Measured on random images, with random weights."""

    @abstractmethod
    def seconds(self, cost: Cost, trials: Sequence[Work]) -> float:
        """For all these trials together, without decoding."""

    def space(self) -> Space:
        """What a sweep draws at random."""
        return {}

    def unused(self, given: Flat) -> list[str]:
        """Those of the settings that have no effect."""
        return []


def weight_bytes(method: Method) -> int:
    return sum(tensor.nbytes for tensor in method.classifier.state_dict().values())


def timed(job: Callable[[int], torch.Tensor], repeats: int = 2) -> float:
    """The seconds of one call. Reading its result waits for the device, and call 0 warms up."""
    job(0).sum().item()
    start = time.perf_counter()
    for repeat in range(repeats):
        job(1 + repeat).sum().item()
    return (time.perf_counter() - start) / repeats


def _with_blueprint(settings: Settings) -> Settings:
    """A run keeps a `config.json` from the hub or from a folder, so that it opens without them."""
    names = [name for name in member_names(settings.backbone) if not is_registered(name)]
    if not names or settings.model.blueprint:
        return settings
    blueprints = json.dumps({name: asdict(find_blueprint(name)) for name in names})
    model = settings.model.model_copy(update={"blueprint": blueprints})
    return settings.model_copy(update={"model": model})
