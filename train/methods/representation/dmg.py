"""DMG: each source learns a random mask of its own over the shared features."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from modekit.train.config.settings import Options, Weight
from modekit.train.config.space import log_uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Method, Setup
from modekit.train.engine.update import Updater
from modekit.train.models.insertion import InsertionPoint

_SMOOTHING = 1e-6


class DMGOptions(Options):
    overlap_weight: Weight = Field(default=0.1, description="on the overlap of the domains' masks")


class MeanMask(nn.Module):
    """Outside training, each feature is scaled by its mean chance of being kept."""

    chances: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("chances", torch.ones(channels))

    def forward(self, features: Tensor) -> Tensor:
        return features if self.training else features * self.chances


class DMG(Method):
    """The head is linear, so the mean mask gives the mean of the domains' logits."""

    paper = "Chattopadhyay et al., Learning to Balance Specificity and Invariance, ECCV 2020"
    Options = DMGOptions
    space = {"overlap_weight": log_uniform(0.01, 1)}
    needs_domains = True
    options: DMGOptions

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        width = self.classifier.head.in_features
        self.mask_logits = nn.Parameter(torch.rand(setup.domains, width))
        self.classifier.insert(InsertionPoint("", width), MeanMask(width))
        self._store_mean_mask()

    def loss(self, batch: Batch) -> Losses:
        chances = self.mask_logits.sigmoid()
        own = chances[batch.domains]
        masks = own + (own.bernoulli() - own).detach()  # the gradient passes straight through
        logits = self.classifier.logits(masks * self.classifier.features(batch.images))
        risk = F.cross_entropy(logits, batch.labels)

        shared, sizes = chances @ chances.T, chances.sum(1)
        overlaps = (shared + _SMOOTHING) / (sizes[:, None] + sizes - shared + _SMOOTHING)
        overlap = overlaps.triu(1).sum() / (self.domains * (self.domains - 1) / 2)
        loss = risk + self.options.overlap_weight * overlap
        return {"loss": loss, "risk": risk, "overlap": overlap}

    def step(self, batch: Batch, update: Updater) -> Losses:
        losses = super().step(batch, update)
        self._store_mean_mask()
        return losses

    @torch.no_grad()
    def _store_mean_mask(self) -> None:
        self.classifier.inserted[0].get_buffer("chances").copy_(self.mask_logits.sigmoid().mean(0))
