"""DSU: draw each image's feature statistics anew, with the spread that they have in the batch."""

import torch
from torch import Tensor

from modekit.train.config.space import uniform
from modekit.train.engine.method import Setup
from modekit.train.methods.shared.dual import PerturbationOptions, Perturbed
from modekit.train.methods.shared.statistics import RandomPerturbation, moments, restyle

_POINTS = ("stem", "pool", "stage1", "stage2", "stage3", "stage4")


class UncertainStatistics(RandomPerturbation):
    def perturb(self, maps: Tensor) -> Tensor:
        own = moments(maps)
        mean, deviation = (s + torch.randn_like(s) * (s.var(0) + 1e-6).sqrt() for s in own)
        return restyle(maps, own, (mean, deviation))


class DSU(Perturbed):
    paper = "Li et al., Uncertainty Modeling for Out-of-Distribution Generalization, ICLR 2022"
    Options = PerturbationOptions
    space = {"chance": uniform(0.1, 1)}
    options: PerturbationOptions

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        for point in self.classifier.find_points(_POINTS):
            self.classifier.insert(point, UncertainStatistics(self.options.chance))
