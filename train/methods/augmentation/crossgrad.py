"""CrossGrad: a label network and a domain network each train on images that trouble the other."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from modekit.train.config.settings import Fraction, Options, Weight
from modekit.train.config.space import uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Method, Setup
from modekit.train.hardware import distributed

_STEEPEST = 0.1


class CrossGradOptions(Options):
    label_step: Weight = Field(default=1, description="epsilon, for the label network's images")
    domain_step: Weight = Field(default=1, description="epsilon, for the domain network's images")
    label_share: Fraction = Field(default=0.5, description="alpha: their weight in its loss")
    domain_share: Fraction = Field(default=0.5, description="alpha, for the domain network")


class CrossGrad(Method):
    paper = "Shankar et al., Generalizing Across Domains via Cross-Gradient Training, ICLR 2018"
    Options = CrossGradOptions
    space = {"label_step": uniform(0.5, 2.5), "label_share": uniform(0.1, 0.9)}
    needs_domains = True
    options: CrossGradOptions

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.domain_network = setup.new_classifier(outputs=setup.domains)

    def loss(self, batch: Batch) -> Losses:
        options, images = self.options, batch.images.detach().requires_grad_()
        label_risk = F.cross_entropy(self.classifier(images), batch.labels)
        domain_risk = F.cross_entropy(self.domain_network(images), batch.domains)
        other_domain = self._climb(images, domain_risk, options.label_step)
        other_label = self._climb(images, label_risk, options.domain_step)
        label_moved = F.cross_entropy(self.classifier(other_domain), batch.labels)
        domain_moved = F.cross_entropy(self.domain_network(other_label), batch.domains)
        label_loss = label_risk.lerp(label_moved, options.label_share)
        domain_loss = domain_risk.lerp(domain_moved, options.domain_share)
        return {"loss": label_loss + domain_loss, "risk": label_loss, "domain_risk": domain_loss}

    def _climb(self, images: Tensor, risk: Tensor, step: float) -> Tensor:
        """A step up the whole batch's mean risk, taken and clipped in normalised pixels."""
        (gradient,) = torch.autograd.grad(
            risk / distributed.world_size(), images, retain_graph=True
        )
        std = self.classifier.std
        return images.detach() + step * std * (std * gradient).clamp(-_STEEPEST, _STEEPEST)
