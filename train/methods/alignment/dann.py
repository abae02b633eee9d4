"""DANN: a critic learns to tell the domain from the features, and the features to defeat it."""

from itertools import pairwise

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from modekit.train.config.settings import Count, Options, Weight
from modekit.train.config.space import choice, log_integer, log_uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Method, Setup
from modekit.train.engine.update import MAIN, Trained, Updater
from modekit.train.methods.shared.domains import BALANCED


class DANNOptions(Options):
    penalty_weight: Weight = Field(default=1, description="lambda: the weight of the critic's loss")
    critic_steps: Count = Field(default=1, description="its steps for each of the classifier's")
    critic_rate: float = Field(default=1, gt=0, description="its learning rate, over the run's")
    critic_decay: Weight = Field(default=0, description="its weight decay")
    critic_width: Count = Field(default=256, description="its hidden units")
    critic_depth: int = Field(default=3, ge=2, description="its linear layers")
    critic_dropout: float = Field(default=0, ge=0, lt=1, description="between them")
    gradient_penalty: Weight = Field(default=0, description="on its slope in the features")


class DANN(Method):
    paper = "Ganin et al., Domain-Adversarial Training of Neural Networks, JMLR 2016"
    Options = DANNOptions
    defaults = {**BALANCED, "optimizer.momentum": 0.5, "optimizer.beta2": 0.9}
    space = {
        "penalty_weight": log_uniform(0.01, 100),
        "critic_steps": log_integer(1, 8),
        "critic_rate": log_uniform(0.1, 10),
        "critic_decay": log_uniform(1e-6, 0.01),
        "critic_width": log_integer(64, 1024),
        "critic_depth": choice(3, 4, 5),
        "critic_dropout": choice(0.0, 0.1, 0.5),
        "gradient_penalty": log_uniform(0.01, 10),
        "optimizer.momentum": choice(0.0, 0.5),
    }
    needs_domains = True
    options: DANNOptions

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        options, self.critic = self.options, nn.Sequential()
        hidden = [options.critic_width] * (options.critic_depth - 1)
        for sizes in pairwise([self.classifier.head.in_features, *hidden]):
            self.critic.extend([nn.Linear(*sizes), nn.Dropout(options.critic_dropout), nn.ReLU()])
        self.critic.append(nn.Linear(options.critic_width, setup.domains))
        rate = options.critic_rate * setup.settings.optimizer.lr
        self._critic_settings = {"lr": rate, "weight_decay": options.critic_decay}

    def optimizers(self) -> dict[str, Trained]:
        others = (p for name, p in self.named_parameters() if not name.startswith("classifier."))
        critic = Trained(others, self._critic_settings)
        return {MAIN: Trained(self.classifier.parameters()), "critic": critic}

    def loss(self, batch: Batch) -> Losses:
        with torch.set_grad_enabled(not self._critics_turn(batch.step)):
            features = self.classifier.dropout(self.classifier.features(batch.images))
            risk = F.cross_entropy(self.classifier.head(features), batch.labels)
        critic_loss = self._critic_loss(features.requires_grad_(), batch)
        loss = risk - self.options.penalty_weight * critic_loss
        return {"loss": loss, "risk": risk, "critic_loss": critic_loss}

    def step(self, batch: Batch, update: Updater) -> Losses:
        losses = self.loss(batch)
        if self._critics_turn(batch.step):
            update(losses["critic_loss"], "critic")
        else:
            update(losses["loss"])
        return losses

    def critic_losses(self, features: Tensor, batch: Batch) -> Tensor:
        return F.cross_entropy(self.critic(features), batch.domains, reduction="none")

    def critic_risk(self, losses: Tensor, batch: Batch) -> Tensor:
        return losses.mean()

    def _critics_turn(self, step: int) -> bool:
        return (step + 1) % (self.options.critic_steps + 1) < self.options.critic_steps

    def _critic_loss(self, features: Tensor, batch: Batch) -> Tensor:
        losses = self.critic_losses(features, batch)
        risk = self.critic_risk(losses, batch)
        if not self.options.gradient_penalty:
            return risk
        (slopes,) = torch.autograd.grad(losses.sum(), features, create_graph=True)
        return risk + self.options.gradient_penalty * slopes.square().sum(1).mean()
