"""MASF: after a trial step, the domains should agree on how the classes relate, and cluster."""

from collections.abc import Sequence

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from modekit.train.config.settings import Options, Weight
from modekit.train.config.space import log_uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Setup
from modekit.train.methods.shared.by_domain import ByDomain, DomainPart
from modekit.train.methods.shared.discrepancy import squared_distances
from modekit.train.methods.shared.domains import Groups

_TEMPERATURE = 2


class MASFOptions(Options):
    global_weight: Weight = Field(default=1, description="on aligning the classes' soft labels")
    local_weight: Weight = Field(default=0.005, description="on the triplet loss")
    margin: Weight = Field(default=10, description="between squared distances of embeddings")


class MASF(ByDomain):
    """First order, as the authors' code is."""

    paper = "Dou et al., MASF, NeurIPS 2019; our reading, with no reference check"
    Options = MASFOptions
    space = {"global_weight": log_uniform(0.1, 10), "local_weight": log_uniform(5e-4, 0.05)}
    options: MASFOptions

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._trial_lr, width = setup.settings.optimizer.lr, self.classifier.head.in_features
        layers = nn.Linear(width, 1024), nn.LeakyReLU(0.2), nn.Linear(1024, 256), nn.LeakyReLU(0.2)
        self.embedding = nn.Sequential(*layers)

    def loss(self, batch: Batch) -> Losses:
        by_domain, options = self.parts(batch), self.options
        parts = [by_domain[domain] for domain in self.shuffled_domains(batch.step)]
        risk = torch.stack([part.risk(self.classifier(part.images)) for part in parts[:-1]]).mean()
        stepped = self.trial_step(risk, self._trial_lr)
        features = stepped.features(torch.cat([part.images for part in parts]))
        alignment = class_alignment(parts, stepped.logits(features).chunk(len(parts)))
        labels = torch.cat([part.labels for part in parts])
        triplet = triplet_loss(self.embedding(features), labels, options.margin)
        loss = risk + options.global_weight * alignment + options.local_weight * triplet
        return {"loss": loss, "risk": risk, "alignment": alignment, "triplet_loss": triplet}


def class_alignment(parts: Sequence[DomainPart], logits: Sequence[Tensor]) -> Tensor:
    """The symmetric divergence of each class's soft label, from the last domain to the others."""
    soft, present = [], []
    for part, own in zip(parts, logits, strict=True):
        classes = Groups(F.one_hot(part.labels, own.shape[1]) * (part.weights > 0).float()[:, None])
        soft.append((classes.means(own) / _TEMPERATURE).log_softmax(dim=1))
        present.append(classes.sizes > 0)
    others, last = torch.stack(soft[:-1]), soft[-1]
    divergences = ((others.exp() - last.exp()) * (others - last)).sum(dim=2) / 2
    return (divergences * torch.stack(present[:-1]) * present[-1]).mean()


def triplet_loss(embeddings: Tensor, labels: Tensor, margin: float) -> Tensor:
    """Each pair of a class meets the nearest negative beyond it, or else the farthest one."""
    distances, same = squared_distances(embeddings), labels[:, None] == labels
    beyond = ~same[:, None] & (distances[:, None] > distances[..., None])
    nearest = distances[:, None].masked_fill(~beyond, torch.inf).amin(dim=2)
    farthest = distances.masked_fill(same, 0).amax(dim=1, keepdim=True)
    losses = (margin + distances - nearest.where(beyond.any(dim=2), farthest)).relu()
    pairs = same.triu(1) | same.tril(-1)
    return (losses * pairs).sum() / pairs.sum().clamp(min=1)
