"""MixStyle: mix each image's feature statistics with another image's."""

from pydantic import Field
from torch import Tensor

from modekit.train.config.space import choice, log_uniform, uniform
from modekit.train.engine.method import Setup
from modekit.train.methods.shared.dual import PerturbationOptions, Perturbed
from modekit.train.methods.shared.statistics import (
    RandomPerturbation,
    beta_weights,
    moments,
    restyle,
    shuffled,
)


class MixStyleOptions(PerturbationOptions):
    alpha: float = Field(default=0.1, gt=0, description="the weights are from Beta(alpha, alpha)")
    stages: int = Field(default=3, ge=1, le=4, description="how many stages get a module")


class MixStatistics(RandomPerturbation):
    def __init__(self, chance: float, alpha: float) -> None:
        super().__init__(chance)
        self.alpha = alpha

    def perturb(self, maps: Tensor) -> Tensor:
        mean, deviation = own = moments(maps.detach())
        kept = beta_weights(self.alpha, len(maps), maps.device).view(-1, 1, 1, 1)
        other_mean, other_deviation = shuffled(*own)
        return restyle(
            maps, own, (other_mean.lerp(mean, kept), other_deviation.lerp(deviation, kept))
        )


class MixStyle(Perturbed):
    paper = "Zhou et al., Domain Generalization with MixStyle, ICLR 2021"
    Options = MixStyleOptions
    space = {"chance": uniform(0.1, 1), "alpha": log_uniform(0.05, 0.5), "stages": choice(1, 2, 3)}
    options: MixStyleOptions

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        options = self.options
        for point in self.classifier.find_points(f"stage{n + 1}" for n in range(options.stages)):
            self.classifier.insert(point, MixStatistics(options.chance, options.alpha))
