"""FACT: train on amplitude mixes, and have each view agree with a teacher on the other."""

from copy import deepcopy

from pydantic import Field
from torch.nn import functional as F

from modekit.train.config.settings import Fraction, Weight
from modekit.train.config.space import log_uniform, uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Setup
from modekit.train.engine.update import Updater
from modekit.train.methods.shared.amplitude import AmplitudeMixing, AmplitudeOptions
from modekit.train.methods.shared.averaging import update_average


class FACTOptions(AmplitudeOptions):
    consistency: Weight = Field(default=2, description="beta: the weight of the teacher's terms")
    temperature: float = Field(
        default=10, gt=0, description="T: softens both networks' predictions"
    )
    teacher_momentum: Fraction = Field(default=0.9995, description="of its moving average")


class FACT(AmplitudeMixing):
    paper = "Xu et al., A Fourier-based Framework for Domain Generalization, CVPR 2021"
    Options = FACTOptions
    space = {"mix": uniform(0.2, 1), "consistency": log_uniform(0.5, 200)}
    options: FACTOptions

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.teacher = deepcopy(self.classifier).requires_grad_(False)

    def loss(self, batch: Batch) -> Losses:
        images, labels = self.views(batch)
        logits, temperature = self.classifier(images), self.options.temperature
        other_view = self.teacher(images).roll(len(batch.images), 0)
        ours, theirs = ((each / temperature).log_softmax(1) for each in (logits, other_view))
        divergence = F.kl_div(ours, theirs, reduction="sum", log_target=True) / len(batch.images)
        risk = F.cross_entropy(logits, labels)
        weight = self.options.consistency * self.ramp(batch.epoch)
        return {"loss": risk + weight * divergence, "risk": risk, "divergence": divergence}

    def step(self, batch: Batch, update: Updater) -> Losses:
        losses = super().step(batch, update)
        momentum = min(1 - 1 / (batch.step + 2), self.options.teacher_momentum)
        update_average(self.teacher, self.classifier, momentum)
        return losses
