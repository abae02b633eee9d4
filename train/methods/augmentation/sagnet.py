"""SagNet: one head learns from content, another from style, and the features to defeat that one.

As in DomainBed, an image's style is the mean and the variance of its pooled features.
"""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from modekit.train.config.settings import Options, Weight
from modekit.train.config.space import log_uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Method, Setup
from modekit.train.engine.update import MAIN, Trained, Updater
from modekit.train.methods.shared.statistics import shuffled


class SagNetOptions(Options):
    adversary_weight: Weight = Field(default=0.1, description="lambda: on confusing the style head")


def _split(features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    variance, mean = torch.var_mean(features, dim=1, keepdim=True)
    return (features - mean) / (variance + 1e-5).sqrt(), mean, variance + 1e-5


def with_random_style(features: Tensor) -> Tensor:
    content, mean, variance = _split(features)
    kept = torch.rand_like(mean)
    other_mean, other_variance = shuffled(mean, variance)
    return content * other_variance.lerp(variance, kept).sqrt() + other_mean.lerp(mean, kept)


def with_random_content(features: Tensor) -> Tensor:
    content, mean, variance = _split(features)
    return shuffled(content.detach())[0] * variance.sqrt() + mean


class SagNet(Method):
    paper = "Nam et al., Reducing Domain Gap by Reducing Style Bias, CVPR 2021"
    Options = SagNetOptions
    space = {"adversary_weight": log_uniform(0.01, 10)}
    options: SagNetOptions

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.style_head = nn.Linear(self.classifier.head.in_features, setup.classes)

    def optimizers(self) -> dict[str, Trained]:
        style = Trained(self.style_head.parameters())
        return {MAIN: Trained(self.classifier.parameters()), "style": style}

    def loss(self, batch: Batch) -> Losses:
        logits = self.classifier.head(with_random_style(self._features(batch)))
        return {"loss": F.cross_entropy(logits, batch.labels)}

    def step(self, batch: Batch, update: Updater) -> Losses:
        losses = super().step(batch, update)
        features = self._features(batch)
        logits = self.style_head(with_random_content(features.detach()))
        style_loss = F.cross_entropy(logits, batch.labels)
        update(style_loss, "style")
        confusion = -self.style_head(with_random_content(features)).log_softmax(1).mean()
        update(self.options.adversary_weight * confusion)
        return losses | {"style_loss": style_loss, "confusion": confusion}

    def _features(self, batch: Batch) -> Tensor:
        return self.classifier.dropout(self.classifier.features(batch.images))
