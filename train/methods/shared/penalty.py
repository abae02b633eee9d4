"""The mean of the domains' risks, plus a penalty that is switched on late."""

from abc import abstractmethod

from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from modekit.train.config.settings import Options, Weight
from modekit.train.config.space import log_integer, log_uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Method
from modekit.train.engine.update import Updater
from modekit.train.hardware.distributed import gathered
from modekit.train.methods.shared.domains import BALANCED, Groups


class PenaltyOptions(Options):
    penalty_from: int = Field(
        default=500, ge=0, description="the step until which the penalty's weight is 1"
    )
    penalty_weight: Weight = Field(default=10, description="lambda: its weight from then on")


class Penalised(Method):
    defaults = BALANCED
    space = {"penalty_weight": log_uniform(0.1, 1e5), "penalty_from": log_integer(1, 1e4)}
    needs_domains = True
    options: PenaltyOptions

    @abstractmethod
    def penalty(self, logits: Tensor, labels: Tensor, groups: Groups, risks: Tensor) -> Tensor: ...

    def loss(self, batch: Batch) -> Losses:
        logits, labels = gathered(self.classifier(batch.images)), gathered(batch.labels)
        groups = Groups.of(batch.domains, self.domains)
        risks = groups.means(F.cross_entropy(logits, labels, reduction="none"))
        risk, penalty = groups.average(risks), self.penalty(logits, labels, groups, risks)
        weight = self.options.penalty_weight if batch.step >= self.options.penalty_from else 1
        return {"loss": risk + weight * penalty, "risk": risk, "penalty": penalty}

    def step(self, batch: Batch, update: Updater) -> Losses:
        if batch.step == self.options.penalty_from:
            update.forget()
        return super().step(batch, update)
