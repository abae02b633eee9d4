"""Deep CORAL: the domains' features should have one mean and one covariance."""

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


class CORALOptions(Options):
    penalty_weight: Weight = Field(default=1, description="the weight of the alignment")


def misalignment(features: Tensor, groups: Groups) -> Tensor:
    """The mean squared gap between two domains' means, plus that between their covariances.

    It is averaged over the pairs of domains that have two images or more. The covariances'
    inner products come from those between images, so no matrix of features by features is made.
    """
    means, width = groups.means(features), features.shape[1]
    centred = features - groups.members @ means
    shares = groups.members / (groups.sizes - 1).clamp(min=1)
    products = (
        means @ means.T / width + shares.T @ (centred @ centred.T).square() @ shares / width**2
    )
    gaps = products.diagonal()[:, None] + products.diagonal() - 2 * products
    enough = (groups.sizes >= 2).float()
    pairs = torch.outer(enough, enough).triu(1)
    return (gaps * pairs).sum() / pairs.sum().clamp(min=1)


class CORAL(Method):
    paper = "Sun and Saenko, Deep CORAL, ECCV Workshops 2016; with the means, as in DomainBed"
    Options = CORALOptions
    defaults = BALANCED
    space = {"penalty_weight": log_uniform(0.1, 10)}
    needs_domains = True
    options: CORALOptions

    def loss(self, batch: Batch) -> Losses:
        features = self.classifier.dropout(self.classifier.features(batch.images))
        losses = F.cross_entropy(self.classifier.head(features), batch.labels, reduction="none")
        groups, risks = risks_of(losses, batch.domains, self.domains)
        risk, penalty = groups.average(risks), misalignment(gathered(features), groups)
        return {
            "loss": risk + self.options.penalty_weight * penalty,
            "risk": risk,
            "penalty": penalty,
        }
