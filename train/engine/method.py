"""What a training method is."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from modekit.train.data.batches import Batch
from modekit.train.models.classifier import Classifier, build_classifier
from modekit.train.settings import Options as NoOptions
from modekit.train.settings import Settings
from modekit.train.styles.mechanism import StyleMechanism

Losses = dict[str, Tensor]
Update = Callable[[Tensor], None]


@dataclass(frozen=True)
class Setup:
    """What a method is built from.

    Unless `fresh`, stored weights are about to be loaded, and nothing outside the run is read.
    """

    settings: Settings
    size: tuple[int, int]
    classes: int
    domains: int
    fresh: bool
    mechanism: StyleMechanism | None = None

    def new_classifier(self) -> Classifier:
        model = self.settings.model
        if not self.fresh or self.settings.init:
            model = model.model_copy(update={"pretrained": False, "weights": None})
        return build_classifier(self.settings.backbone, self.size, self.classes, model)


class Method(nn.Module, ABC):
    """A way to train. It keeps all its state in parameters and buffers, so that it resumes.

    Randomness comes from torch's global generator, which the loop seeds at every step.
    """

    paper: ClassVar[str]
    Options: ClassVar[type[NoOptions]] = NoOptions
    takes_mechanism: ClassVar[bool] = False

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.options: Any = self.Options(**setup.settings.options)
        self.classifier = setup.new_classifier()

    def prepare(self, sample: Callable[[int], Tensor]) -> None:
        """Runs once before the first step. `sample(n)` draws n training images."""

    @abstractmethod
    def loss(self, batch: Batch) -> Losses:
        """The objective under the key "loss", and any other numbers worth a curve."""

    def step(self, batch: Batch, update: Update) -> Losses:
        losses = self.loss(batch)
        update(losses["loss"])
        return losses

    def learned_domain_weights(self) -> Tensor | None:
        """Lambda, where the method learns it. Otherwise the sampler decides it."""
        return None
