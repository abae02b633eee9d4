"""Distances between the domains' features, and the objective that lowers one."""

from abc import abstractmethod
from collections.abc import Iterable

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from modekit.train.config.settings import Options, Weight
from modekit.train.config.space import log_uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Method
from modekit.train.hardware.distributed import gathered
from modekit.train.methods.shared.domains import BALANCED, Groups, risks_of


def mean_squared_gap(products: Tensor, present: Tensor) -> Tensor:
    """From the inner products of the domains' summaries to the mean over the pairs present."""
    gaps = products.diagonal()[:, None] + products.diagonal() - 2 * products
    pairs = torch.outer(present.float(), present.float()).triu(1)
    return (gaps * pairs).sum() / pairs.sum().clamp(min=1)


def squared_distances(points: Tensor) -> Tensor:
    products = points @ points.T
    return (products.diagonal()[:, None] + products.diagonal() - 2 * products).clamp(min=0)


def squared_mmd(features: Tensor, groups: Groups, gammas: Iterable[float]) -> Tensor:
    """The maximum mean discrepancy under a sum of the kernels `exp(-gamma * distance ** 2)`."""
    distances = squared_distances(features)
    kernel = torch.stack([(-gamma * distances).exp() for gamma in gammas]).sum(0)
    return mean_squared_gap(groups.means(groups.means(kernel).T), groups.sizes > 0)


class AlignmentOptions(Options):
    penalty_weight: Weight = Field(default=1, description="the weight of the alignment")


class Aligned(Method):
    Options = AlignmentOptions
    defaults = BALANCED
    space = {"penalty_weight": log_uniform(0.1, 10)}
    needs_domains = True
    options: AlignmentOptions

    @abstractmethod
    def discrepancy(self, features: Tensor, groups: Groups) -> Tensor: ...

    def weight_at(self, step: int) -> float:
        return self.options.penalty_weight

    def loss(self, batch: Batch) -> Losses:
        features = self.classifier.dropout(self.classifier.features(batch.images))
        losses = F.cross_entropy(self.classifier.head(features), batch.labels, reduction="none")
        groups, risks = risks_of(losses, batch.domains, self.domains)
        risk, penalty = groups.average(risks), self.discrepancy(gathered(features), groups)
        loss = risk + self.weight_at(batch.step) * penalty
        return {"loss": loss, "risk": risk, "penalty": penalty}
