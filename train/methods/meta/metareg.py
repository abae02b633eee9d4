"""MetaReg: learn an L1 penalty under which a head from one domain does well on another."""

from itertools import chain

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from modekit.train.config.settings import Count
from modekit.train.config.space import choice, log_uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Setup
from modekit.train.engine.update import MAIN, Trained, Updater
from modekit.train.methods.shared.by_domain import ByDomain, DomainPart
from modekit.train.methods.shared.phases import PhaseOptions, with_zeros


class MetaRegOptions(PhaseOptions):
    inner_lr: float = Field(default=0.01, gt=0, description="the rate of a head's trial steps")
    inner_steps: Count = Field(default=3, description="l: the trial steps of an episode")
    penalty_lr: float = Field(default=0.01, gt=0, description="the rate of the penalty's weights")


class MetaReg(ByDomain):
    """The first phase has a head for each source. The second trains one, under the penalty."""

    paper = "Balaji et al., MetaReg, NeurIPS 2018; our reading, with no reference check"
    Options = MetaRegOptions
    space = {"inner_steps": choice(1, 3, 5), "penalty_lr": log_uniform(1e-3, 0.1)}
    options: MetaRegOptions

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        head = self.classifier.head
        self.heads = nn.ModuleList(
            nn.Linear(head.in_features, setup.classes) for _ in range(setup.domains)
        )
        self.penalty_weights = nn.Parameter(torch.zeros_like(head.weight))

    def optimizers(self) -> dict[str, Trained]:
        networks = chain(self.classifier.parameters(), self.heads.parameters())
        plain = {"name": "sgd", "lr": self.options.penalty_lr, "weight_decay": 0}
        return {MAIN: Trained(networks), "penalty": Trained([self.penalty_weights], plain)}

    def loss(self, batch: Batch) -> Losses:
        classifier, parts = self.classifier, self.parts(batch)
        features = classifier.features(torch.cat([part.images for part in parts]))
        features = classifier.dropout(features)
        by_domain = [*zip(parts, features.chunk(self.domains), strict=True)]
        if batch.progress >= self.options.first_phase:
            risk = torch.stack([p.risk(classifier.head(f)) for p, f in by_domain]).mean()
            penalty = (self.penalty_weights * classifier.head.weight.abs()).sum()
            return with_zeros(
                {"loss": risk + penalty, "risk": risk, "penalty": penalty}, "meta_risk"
            )

        risks = (p.risk(head(f)) for head, (p, f) in zip(self.heads, by_domain, strict=True))
        risk = torch.stack([*risks]).mean()
        # The one head learns too, so that a checkpoint of this phase can predict.
        detached = [(part, own.detach()) for part, own in by_domain]
        pooled = torch.stack([p.risk(classifier.head(f)) for p, f in detached]).mean()
        seen, unseen, *_ = self.shuffled_domains(batch.step)
        meta_risk = self.episode([*self.heads][seen], detached[seen], detached[unseen])
        return with_zeros({"loss": risk + pooled, "risk": risk, "meta_risk": meta_risk}, "penalty")

    def step(self, batch: Batch, update: Updater) -> Losses:
        losses = self.loss(batch)
        if losses["meta_risk"].requires_grad:
            update(losses["meta_risk"], "penalty")
        update(losses["loss"])
        return losses

    def episode(
        self, head: nn.Module, seen: tuple[DomainPart, Tensor], unseen: tuple[DomainPart, Tensor]
    ) -> Tensor:
        """The risk on the `unseen` domain, after penalised steps of a head on its own."""
        weight, bias = (p.detach().requires_grad_() for p in head.parameters())
        part, features = seen
        for _ in range(self.options.inner_steps):
            penalty = (self.penalty_weights * weight.abs()).sum()
            loss = part.risk(F.linear(features, weight, bias)) + penalty
            [slope] = torch.autograd.grad(loss, weight, create_graph=True)
            weight = weight - self.options.inner_lr * slope
        part, features = unseen
        return part.risk(F.linear(features, weight, bias))
