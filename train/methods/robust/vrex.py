"""V-REx: the domains' risks should be equal."""

from torch import Tensor

from modekit.train.methods.shared.domains import Groups
from modekit.train.methods.shared.penalty import Penalised, PenaltyOptions


class VREx(Penalised):
    paper = "Krueger et al., Out-of-Distribution Generalization via Risk Extrapolation, ICML 2021"
    Options = PenaltyOptions

    def penalty(self, logits: Tensor, labels: Tensor, groups: Groups, risks: Tensor) -> Tensor:
        return groups.average((risks - groups.average(risks)).square())
