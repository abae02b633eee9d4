"""SAND-mask: a smooth AND-mask, which is higher where the gradients' sizes agree too."""

from pydantic import Field
from torch import Tensor

from modekit.train.config.settings import Options
from modekit.train.config.space import log_uniform, uniform
from modekit.train.methods.robust.gradient_masks import GradientMask


class SANDMaskOptions(Options):
    agreement: float = Field(
        default=0.5, ge=0, lt=1, description="tau: the mean sign above which the mask opens"
    )
    steepness: float = Field(default=10, gt=0, description="k: how fast it opens")


class SANDMask(GradientMask):
    paper = "Shahtalebi et al., SAND-mask, 2021"
    Options = SANDMaskOptions
    space = {"agreement": uniform(0, 1), "steepness": log_uniform(1e-3, 1e5)}
    options: SANDMaskOptions

    def mask(self, gradients: Tensor, agreement: Tensor) -> Tensor:
        variance = (gradients - gradients.mean(0)).square().sum(0) / (len(gradients) - 1)
        margin = self.options.steepness * (agreement - self.options.agreement)
        return (margin / variance.clamp(min=1e-30)).tanh().relu()
