"""IRMv1: in no domain should scaling the logits lower the risk."""

from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from modekit.train.config.settings import Weight
from modekit.train.methods.shared.domains import Groups
from modekit.train.methods.shared.penalty import Penalised, PenaltyOptions


class IRMOptions(PenaltyOptions):
    penalty_weight: Weight = Field(default=100, description="lambda: its weight from then on")
    halves: bool = Field(
        default=True, description="an unbiased penalty for small batches, from two halves of each"
    )


class IRM(Penalised):
    paper = "Arjovsky et al., Invariant Risk Minimization, 2019"
    Options = IRMOptions
    options: IRMOptions

    def penalty(self, logits: Tensor, labels: Tensor, groups: Groups, risks: Tensor) -> Tensor:
        # The derivative of each image's cross-entropy in w, for the logits times w, at w = 1.
        slopes = ((logits.softmax(1) - F.one_hot(labels, logits.shape[1])) * logits).sum(1)
        if not self.options.halves:
            return groups.average(groups.means(slopes).square())
        odd = groups.members * (groups.members.cumsum(0) % 2)
        first, second = Groups(odd).means(slopes), Groups(groups.members - odd).means(slopes)
        return groups.average(first * second, least=2)
