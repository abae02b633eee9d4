"""Entropy regularisation: align the features, and the classes' posteriors, across the domains."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from modekit.train.config.settings import Options, Weight
from modekit.train.config.space import log_uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Method, Setup
from modekit.train.engine.update import MAIN, Trained, Updater
from modekit.train.hardware.distributed import gathered
from modekit.train.methods.shared.adversary import perceptron, scale_gradient
from modekit.train.methods.shared.domains import BALANCED, Groups

_HEAD_RATE = 0.1  # of the run's


class EROptions(Options):
    critic_weight: Weight = Field(default=0.1, description="on hiding the domain from a critic")
    entropy_weight: Weight = Field(
        default=0.001, description="on defeating each domain's adversary"
    )
    transfer_weight: Weight = Field(default=0.05, description="on suiting the other domains' heads")
    head_dropout: float = Field(
        default=0.5, ge=0, lt=1, description="in the critic and those heads"
    )


class ER(Method):
    """Each domain has a `helper` and an `adversary`: heads that learn its classes."""

    paper = "Zhao et al., Domain Generalization via Entropy Regularization, NeurIPS 2020"
    Options = EROptions
    defaults = BALANCED
    space = {
        "critic_weight": log_uniform(0.01, 1),
        "entropy_weight": log_uniform(1e-4, 0.01),
        "transfer_weight": log_uniform(0.005, 0.5),
    }
    needs_domains = True
    options: EROptions

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.critic = self._head(setup.domains)
        self.helpers, self.adversaries = (
            nn.ModuleList(self._head(setup.classes) for _ in range(setup.domains)) for _ in range(2)
        )
        self._slower = {"lr": _HEAD_RATE * setup.settings.optimizer.lr}

    def optimizers(self) -> dict[str, Trained]:
        return {
            MAIN: Trained([*self.classifier.parameters(), *self.critic.parameters()]),
            "helpers": Trained(self.helpers.parameters(), self._slower),
            "adversaries": Trained(self.adversaries.parameters(), self._slower),
        }

    def loss(self, batch: Batch) -> Losses:
        return self._losses(self._features(batch), batch)

    def step(self, batch: Batch, update: Updater) -> Losses:
        features, labels = self._features(batch), gathered(batch.labels)
        fixed, members = gathered(features.detach()), Groups.of(batch.domains, self.domains).members
        update(_balanced_risk(self.helpers, fixed, labels, members), "helpers")
        losses = self._losses(features, batch)
        gradients = update.gradients(losses["adversary_loss"], "adversaries", retain_graph=True)
        update(losses["loss"])
        update.apply(gradients, "adversaries")
        return losses

    def _losses(self, features: Tensor, batch: Batch) -> Losses:
        """The weights scale only what reaches the features, so the heads learn at full speed."""
        options, labels = self.options, gathered(batch.labels)
        members, whole = Groups.of(batch.domains, self.domains).members, gathered(features)
        guesses = self.critic(scale_gradient(features, -options.critic_weight))
        helped = scale_gradient(whole, options.transfer_weight)
        opposed = scale_gradient(whole, -options.entropy_weight)
        losses = {
            "risk": F.cross_entropy(self.classifier.head(features), batch.labels),
            "critic_loss": F.cross_entropy(guesses, batch.domains),
            "transfer_loss": _balanced_risk(self.helpers, helped, labels, 1 - members),
            "adversary_loss": _balanced_risk(self.adversaries, opposed, labels, members),
        }
        return {"loss": torch.stack([*losses.values()]).sum(), **losses}

    def _features(self, batch: Batch) -> Tensor:
        return self.classifier.dropout(self.classifier.features(batch.images))

    def _head(self, outputs: int) -> nn.Module:
        widths = (self.classifier.head.in_features, 1024, 256, outputs)
        head = perceptron(*widths, dropout=self.options.head_dropout, dropout_from=1)
        for layer in head:
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight, 0.1)
                nn.init.zeros_(layer.bias)
        return head


def _balanced_risk(
    heads: nn.ModuleList, features: Tensor, labels: Tensor, members: Tensor
) -> Tensor:
    """The mean over the heads, each on its column's images, with every class counting alike."""
    risks = []
    for head, member in zip(heads, members.T, strict=True):
        logits = head(features)
        classes = Groups(member[:, None] * F.one_hot(labels, logits.shape[1]))
        losses = F.cross_entropy(logits, labels, reduction="none")
        risks.append(classes.average(classes.means(losses)))
    return torch.stack(risks).mean()
