"""MMD: the domains' features should have one distribution, as Gaussian kernels see it."""

from collections.abc import Mapping

from pydantic import Field
from torch import Tensor

from modekit.train.config.settings import Settings
from modekit.train.methods.shared.discrepancy import Aligned, AlignmentOptions, squared_mmd
from modekit.train.methods.shared.domains import Groups
from modekit.train.models.backbones import first_weights

_GAMMAS = (0.001, 0.01, 0.1, 1, 10, 100, 1000)


class MMDOptions(AlignmentOptions):
    penalty_from: int = Field(
        default=0, ge=0, description="the first step with the penalty; 100 from random weights"
    )


class MMD(Aligned):
    paper = "Li et al., Adversarial Feature Learning, CVPR 2018; its MMD alone, as in DomainBed"
    Options = MMDOptions
    options: MMDOptions

    @classmethod
    def defaults_with(cls, settings: Settings) -> Mapping[str, object]:
        """A random network's features lie so close that the penalty would draw them to a point."""
        return cls.defaults if first_weights(settings) else {"penalty_from": 100, **cls.defaults}

    def weight_at(self, step: int) -> float:
        return self.options.penalty_weight * (step >= self.options.penalty_from)

    def discrepancy(self, features: Tensor, groups: Groups) -> Tensor:
        return squared_mmd(features, groups, _GAMMAS)
