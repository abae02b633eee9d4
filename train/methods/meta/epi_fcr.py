"""Epi-FCR: the features must suit heads that never saw their domain, and the head such features."""

import torch
from pydantic import Field
from torch import nn

from modekit.train.config.settings import Options, Weight
from modekit.train.config.space import log_uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Setup
from modekit.train.engine.update import MAIN, Trained, Updater
from modekit.train.methods.shared.by_domain import ByDomain


class EpiFCROptions(Options):
    feature_weight: Weight = Field(default=2, description="for another domain's head")
    head_weight: Weight = Field(default=0.05, description="for another domain's features")
    random_weight: Weight = Field(default=0.1, description="for a fixed random head")
    episodes_from: int = Field(default=500, ge=0, description="the step at which those three start")


class EpiFCR(ByDomain):
    """Each domain has an `expert`: a whole network that learns from it alone."""

    paper = "Li et al., Episodic Training for Domain Generalization, ICCV 2019"
    Options = EpiFCROptions
    space = {f"{part}_weight": log_uniform(0.01, 3) for part in ("feature", "head", "random")}
    options: EpiFCROptions

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.experts = nn.ModuleList(setup.new_classifier() for _ in range(setup.domains))
        width = self.classifier.head.in_features
        self.random_head = nn.Linear(width, setup.classes).requires_grad_(False)

    def optimizers(self) -> dict[str, Trained]:
        experts = Trained(self.experts.parameters())
        return {MAIN: Trained(self.classifier.parameters()), "experts": experts}

    def loss(self, batch: Batch) -> Losses:
        parts, classifier, options = self.parts(batch), self.classifier, self.options
        features = [classifier.dropout(classifier.features(part.images)) for part in parts]
        risk, random_risk = (
            torch.stack([p.risk(head(f)) for p, f in zip(parts, features, strict=True)]).sum()
            for head in (classifier.head, self.random_head)
        )
        if batch.step < options.episodes_from:
            return {"loss": risk, "risk": risk}
        unseen, other, *_ = self.shuffled_domains(batch.step)
        part, expert = parts[unseen], [*self.experts][other]
        assert isinstance(expert, type(classifier))
        with torch.no_grad():
            foreign = expert.features(part.images)
        loss = (
            risk
            + options.feature_weight * part.risk(expert.head(features[unseen]))
            + options.head_weight * part.risk(classifier.logits(foreign))
            + options.random_weight * random_risk
        )
        return {"loss": loss, "risk": risk}

    def step(self, batch: Batch, update: Updater) -> Losses:
        pairs = zip(self.parts(batch), self.experts, strict=True)
        expert_risk = torch.stack([part.risk(expert(part.images)) for part, expert in pairs]).sum()
        update(expert_risk, "experts")
        return super().step(batch, update) | {"expert_risk": expert_risk}
