"""Fishr: the variance of the head's gradients should be the same in every domain."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from modekit.train.config.settings import Options, Weight
from modekit.train.config.space import integer, log_uniform, uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Method, Setup
from modekit.train.engine.update import Updater
from modekit.train.hardware.distributed import gathered
from modekit.train.methods.shared.domains import BALANCED, Groups


class FishrOptions(Options):
    penalty_from: int = Field(
        default=1500, ge=0, description="the step at which the penalty starts"
    )
    penalty_weight: Weight = Field(default=1000, description="lambda: its weight from then on")
    smoothing: float = Field(
        default=0.95, ge=0, lt=1, description="the momentum of the variances' moving averages"
    )


def gradient_variances(features: Tensor, errors: Tensor, groups: Groups) -> Tensor:
    """`[domains, classes, features + 1]`. An image's gradient is its error times its features."""
    inputs = F.pad(features, (0, 1), value=1)  # for the bias
    shares = groups.members / groups.sizes.clamp(min=1)
    mean, square = (
        torch.einsum("nd,nc,nf->dcf", shares, errors**power, inputs**power) for power in (1, 2)
    )
    return square - mean.square()


class Fishr(Method):
    paper = "Rame, Dancette and Cord, Fishr: Invariant Gradient Variances, ICML 2022"
    Options = FishrOptions
    defaults = BALANCED
    space = {
        "penalty_weight": log_uniform(10, 1e4),
        "penalty_from": integer(0, 5000),
        "smoothing": uniform(0.9, 0.99),
    }
    needs_domains = True
    options: FishrOptions
    variances: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        shape = (setup.domains, setup.classes, self.classifier.head.in_features + 1)
        self.register_buffer("variances", torch.zeros(shape))

    def loss(self, batch: Batch) -> Losses:
        features = self.classifier.dropout(self.classifier.features(batch.images))
        logits, smoothing = self.classifier.head(features), self.options.smoothing
        errors = logits.softmax(1) - F.one_hot(batch.labels, logits.shape[1])
        groups = Groups.of(batch.domains, self.domains)
        now = gradient_variances(gathered(features), gathered(errors), groups)
        averages = self.variances + (1 - smoothing) * (groups.sizes > 0)[:, None, None] * (
            now - self.variances
        )
        self.variances.copy_(averages.detach())
        # The division leaves the gradient's size independent of the smoothing.
        penalty = ((averages - averages.mean(0)) / (1 - smoothing)).square().mean()
        risk = F.cross_entropy(logits, batch.labels)
        weight = self.options.penalty_weight * (batch.step >= self.options.penalty_from)
        return {"loss": risk + weight * penalty, "risk": risk, "penalty": penalty}

    def step(self, batch: Batch, update: Updater) -> Losses:
        if batch.step == self.options.penalty_from:
            update.forget()
        return super().step(batch, update)
