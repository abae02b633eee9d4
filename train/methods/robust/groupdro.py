"""GroupDRO: the domains with the higher risks gain weight."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from modekit.train.config.settings import Options, Weight
from modekit.train.config.space import log_uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Method, Setup
from modekit.train.methods.shared.domains import BALANCED, reweighted_risk


class GroupDROOptions(Options):
    weight_step: Weight = Field(default=0.01, description="eta: the step size of the weights")


class GroupDRO(Method):
    paper = "Sagawa et al., Distributionally Robust Neural Networks for Group Shifts, ICLR 2020"
    Options = GroupDROOptions
    defaults = BALANCED
    space = {"weight_step": log_uniform(1e-3, 0.1)}
    needs_domains = True
    options: GroupDROOptions
    log_weights: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.register_buffer("log_weights", torch.zeros(setup.domains))

    def loss(self, batch: Batch) -> Losses:
        losses = F.cross_entropy(self.classifier(batch.images), batch.labels, reduction="none")
        step = self.options.weight_step
        return {"loss": reweighted_risk(losses, batch.domains, self.log_weights, step)}

    def learned_domain_weights(self) -> Tensor:
        return self.log_weights.softmax(0)
