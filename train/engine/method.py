"""What a training method is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from modekit.core.errors import InputError
from modekit.train.config.settings import Options as NoOptions
from modekit.train.config.settings import Settings
from modekit.train.config.space import Space
from modekit.train.data.examples import Batch
from modekit.train.engine.lookahead import TrialNetwork, trial_step
from modekit.train.engine.update import MAIN, Trained, Updater, layer_factors
from modekit.train.models.classifier import Classifier, Parent, build_classifier
from modekit.train.styles.mechanism import StyleMechanism

Losses = dict[str, Tensor]


@dataclass(frozen=True)
class Setup:
    """What a method is built from.

    Attributes:
        settings: The run's settings.
        size: The images' height and width.
        classes: The number of classes.
        domains: The number of sources.
        fresh: Whether the run starts now. Otherwise stored weights are about to be loaded, and
            nothing outside the run is read.
        mechanism: The user's own style mechanism, if one was given.
        parent: The classifier to start from, under `--init`.
        rows: The number of source images, which a batch's `rows` stay below.
    """

    settings: Settings
    size: tuple[int, int]
    classes: int
    domains: int
    fresh: bool
    mechanism: StyleMechanism | None = None
    parent: Parent | None = None
    rows: int = 0

    def new_classifier(self, outputs: int | None = None) -> Classifier:
        """The run's network at its start, with a head for the classes or for other `outputs`."""
        model = self.settings.model
        if not self.fresh or self.parent:
            model = model.model_copy(update={"pretrained": False, "weights": None})
        name = self.settings.backbone
        classifier = build_classifier(name, self.size, outputs or self.classes, model)
        if self.parent:
            classifier.inherit(self.parent, head=outputs is None)
        return classifier


class Method(nn.Module, ABC):
    """A way to train `classifier`, the network that is exported.

    It keeps all its state in parameters and buffers, so that it resumes. Randomness comes from
    torch's global generator, which the loop seeds at every step.

    `defaults` are settings that it changes unless the user gives them, and `space` says how a
    sweep draws its options.
    """

    paper: ClassVar[str] = ""
    Options: ClassVar[type[NoOptions]] = NoOptions
    defaults: ClassVar[Mapping[str, object]] = {}
    space: ClassVar[Space] = {}
    needs_domains: ClassVar[bool] = False
    takes_mechanism: ClassVar[bool] = False

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        if self.needs_domains and setup.domains < 2:
            raise InputError(
                f"{setup.settings.method} compares source domains, and there is only one. Give it "
                "two or more, or take a method that needs no domain labels, such as mode-x."
            )
        self.options: Any = self.Options(**setup.settings.options)
        self.domains = setup.domains
        self.classifier = setup.new_classifier()

    @classmethod
    def defaults_with(cls, settings: Settings) -> Mapping[str, object]:
        """`defaults`, where what suits the method depends on the other settings."""
        return cls.defaults

    @classmethod
    def space_with(cls, options: Mapping[str, object]) -> Space:
        """`space`, where what is worth drawing depends on the other options."""
        return cls.space

    def prepare(self, sample: Callable[[int], Tensor]) -> None:
        """Runs once before the first step. `sample(n)` draws n training images."""

    def before_epoch(self, epoch: int, batches: Iterator[Batch]) -> None:
        """Runs before each epoch. `batches` is one pass over the training images, not augmented."""

    def after_training(self, validation: Iterator[Batch]) -> None:
        """Runs once with the kept weights, to warn of what it finds on the validation images."""

    @abstractmethod
    def loss(self, batch: Batch) -> Losses:
        """The objective under the key "loss", and any other numbers worth a curve."""

    def optimizers(self) -> dict[str, Trained]:
        """What each optimiser moves, by the name that `update` takes."""
        return {MAIN: Trained(self.parameters())}

    def step(self, batch: Batch, update: Updater) -> Losses:
        """Learn from one batch, and return the numbers to log, as `loss` does."""
        losses = self.loss(batch)
        update(losses["loss"])
        return losses

    def trial_step(self, loss: Tensor, lr: float, *, second_order: bool = False) -> TrialNetwork:
        """The classifier as one step of gradient descent on `loss` would leave it.

        The classifier itself stays as it is. A loss of the result is differentiable in its
        weights, and with `second_order` through the step too.
        """
        return trial_step(self.classifier, loss, lr, second_order)

    def explored_weight(self) -> float:
        """Theorem 2's beta: the weight of explored images in the objective."""
        return 0.0

    def learned_domain_weights(self) -> Tensor | None:
        """Lambda, where the method learns it. Otherwise the sampler decides it."""
        return None


def classifiers_of(method: Method) -> list[Classifier]:
    return [module for module in method.modules() if isinstance(module, Classifier)]


def use_bfloat16(method: Method, wanted: bool) -> None:
    for classifier in classifiers_of(method):
        classifier.use_bfloat16(wanted)


@contextmanager
def in_bfloat16(method: Method, wanted: bool) -> Iterator[None]:
    use_bfloat16(method, wanted)
    try:
        yield
    finally:
        use_bfloat16(method, False)


def updater_for(method: Method, settings: Settings) -> Updater:
    backbones: dict[nn.Parameter, float] = {}
    for network in classifiers_of(method):
        backbones |= layer_factors(network.backbone, settings.optimizer.layer_decay)
    return Updater(method.optimizers(), settings.optimizer, backbones)
