"""Mixup across domains: blend two domains' images, and their labels with them."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from modekit.train.config.settings import Options
from modekit.train.config.space import log_uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Method
from modekit.train.methods.shared.domains import BALANCED
from modekit.train.methods.shared.statistics import beta_weights


class MixupOptions(Options):
    alpha: float = Field(default=0.2, gt=0, description="the weights are from Beta(alpha, alpha)")


def partners(domains: Tensor, count: int) -> Tensor:
    """For each image, one from the next domain in a random ring of those that the batch has."""
    places = torch.randperm(count, device=domains.device)[domains]
    order = places.argsort(stable=True)
    ranked = places[order]
    first, after = (torch.searchsorted(ranked, ranked, right=right) for right in (False, True))
    following = after % len(ranked)  # where the next domain starts
    rank = torch.arange(len(ranked), device=domains.device) - first
    # One further on, so that a lone domain mixes its own images.
    chosen = order[following + (rank + 1) % (after - first)[following]]
    return torch.empty_like(chosen).scatter_(0, order, chosen)


class Mixup(Method):
    paper = "Zhang et al., mixup, ICLR 2018; across domains as in DomainBed"
    Options = MixupOptions
    defaults = BALANCED
    space = {"alpha": log_uniform(0.1, 10)}
    options: MixupOptions

    def loss(self, batch: Batch) -> Losses:
        images, labels = batch.images, batch.labels
        other = partners(batch.domains, self.domains)
        own = beta_weights(self.options.alpha, self.domains, images.device)[batch.domains]
        logits = self.classifier(images[other].lerp(images, own.view(-1, 1, 1, 1)))
        ours, theirs = (
            F.cross_entropy(logits, y, reduction="none") for y in (labels, labels[other])
        )
        return {"loss": theirs.lerp(ours, own).mean()}
