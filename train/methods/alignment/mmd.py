"""MMD: the domains' features should have one distribution, as Gaussian kernels see it."""

from torch import Tensor

from modekit.train.methods.shared.discrepancy import Aligned, squared_mmd
from modekit.train.methods.shared.domains import Groups

_GAMMAS = (0.001, 0.01, 0.1, 1, 10, 100, 1000)


class MMD(Aligned):
    paper = "Li et al., Adversarial Feature Learning, CVPR 2018; its MMD alone, as in DomainBed"

    def discrepancy(self, features: Tensor, groups: Groups) -> Tensor:
        return squared_mmd(features, groups, _GAMMAS)
