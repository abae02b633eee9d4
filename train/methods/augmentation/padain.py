"""Permuted AdaIN: now and then, images swap their feature statistics."""

from pydantic import Field
from torch import Tensor

from modekit.train.config.settings import Fraction
from modekit.train.config.space import log_uniform
from modekit.train.engine.method import Setup
from modekit.train.methods.shared.dual import PerturbationOptions, Perturbed
from modekit.train.methods.shared.statistics import RandomPerturbation, moments, restyle, shuffled
from modekit.train.models.insertion import before_batch_norms

_WITHOUT_BATCH_NORMS = ("stem", "stage1", "stage2", "stage3", "stage4")


class PAdaINOptions(PerturbationOptions):
    chance: Fraction = Field(
        default=0.01, description=PerturbationOptions.model_fields["chance"].description
    )


class PermuteStatistics(RandomPerturbation):
    def perturb(self, maps: Tensor) -> Tensor:
        if maps[0, 0].numel() == 1:  # one pixel is all mean: the whole image would be swapped
            return maps
        own = moments(maps, 1e-5)
        mean, deviation = shuffled(*own)
        return restyle(maps, own, (mean.detach(), deviation.detach()))


class PAdaIN(Perturbed):
    paper = "Nuriel, Benaim and Wolf, Permuted AdaIN, CVPR 2021"
    Options = PAdaINOptions
    space = {"chance": log_uniform(0.001, 0.1)}
    options: PAdaINOptions

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        points = list(before_batch_norms(self.classifier.backbone))
        for point in points or self.classifier.find_points(_WITHOUT_BATCH_NORMS):
            self.classifier.insert(point, PermuteStatistics(self.options.chance))
