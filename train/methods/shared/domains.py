"""Sums over each domain of a batch. A domain may be absent, and no shape depends on the data."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from modekit.train.hardware.distributed import gathered

BALANCED = {"data.balance": "domains"}


@dataclass(frozen=True)
class Groups:
    """`members` `[n, groups]` is 1 where an image belongs to a group."""

    members: Tensor

    @classmethod
    def of(cls, domains: Tensor, count: int) -> Self:
        """The domains of the whole batch, over all processes."""
        return cls(F.one_hot(gathered(domains), count).float())

    @property
    def sizes(self) -> Tensor:
        return self.members.sum(0)

    def means(self, values: Tensor) -> Tensor:
        """Each group's mean of `[n]` or `[n, d]`, and 0 for an absent group."""
        return (self.members / self.sizes.clamp(min=1)).T @ values

    def average(self, per_group: Tensor, least: int = 1) -> Tensor:
        """The mean over the groups that have at least that many images."""
        present = self.sizes >= least
        return (per_group * present).sum() / present.sum().clamp(min=1)


def risks_of(losses: Tensor, domains: Tensor, count: int) -> tuple[Groups, Tensor]:
    groups = Groups.of(domains, count)
    return groups, groups.means(gathered(losses))


def reweighted_risk(losses: Tensor, domains: Tensor, log_weights: Tensor, step: float) -> Tensor:
    """Raise each domain's log weight by `step` times its risk, and weigh the risks anew."""
    groups, risks = risks_of(losses, domains, len(log_weights))
    absent = groups.sizes == 0
    # A domain that the batch lacks moves with the average, so that rarity costs it nothing.
    log_weights += step * risks.where(~absent, groups.average(risks)).detach()
    return risks @ log_weights.masked_fill(absent, -torch.inf).softmax(0)
