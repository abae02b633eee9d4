"""CNSN: CrossNorm swaps feature statistics in training, and SelfNorm rescales them always."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from modekit.train.config.settings import Fraction, Options
from modekit.train.config.space import uniform
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses, Method, Setup
from modekit.train.methods.shared.statistics import moments, restyle, shuffled

_POINTS = ("stage1", "stage2", "stage3", "stage4")


class CNSNOptions(Options):
    chance: Fraction = Field(default=0.25, description="how often one of the CrossNorms is active")


class CrossNorm(nn.Module):
    """Acts on the next batch alone, once it is made `active`."""

    active = False

    def forward(self, maps: Tensor) -> Tensor:
        if not self.active:
            return maps
        self.active = False
        own = moments(maps, 1e-5)
        mean, deviation = shuffled(*own)
        return restyle(maps, own, (mean, deviation)) if maps[0, 0].numel() > 1 else maps


class SelfNorm(nn.Module):
    """Each channel is gated by a learned function of its own mean and deviation."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(2, channels, 1, 1).uniform_(-(2**-0.5), 2**-0.5))
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, maps: Tensor) -> Tensor:
        mean, deviation = moments(maps, 1e-12)
        gate = self.norm(self.weight[0] * mean + self.weight[1] * deviation).sigmoid()
        return maps * gate.to(maps.dtype)


class CrossSelfNorm(nn.Sequential):
    def __init__(self, channels: int) -> None:
        super().__init__(CrossNorm(), SelfNorm(channels))


class CNSN(Method):
    paper = "Tang et al., CrossNorm and SelfNorm, ICCV 2021"
    Options = CNSNOptions
    space = {"chance": uniform(0.1, 1)}
    options: CNSNOptions

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        for point in self.classifier.find_points(_POINTS):
            self.classifier.insert(point, CrossSelfNorm(point.channels))
        self._cross_norms = [m for m in self.classifier.modules() if isinstance(m, CrossNorm)]

    def loss(self, batch: Batch) -> Losses:
        if torch.rand(()) < self.options.chance:
            self._cross_norms[torch.randint(len(self._cross_norms), ())].active = True
        return {"loss": F.cross_entropy(self.classifier(batch.images), batch.labels)}
