"""AND-mask: move only the weights whose gradients have one sign in enough of the domains."""

from pydantic import Field
from torch import Tensor

from modekit.train.config.settings import Fraction, Options
from modekit.train.config.space import uniform
from modekit.train.methods.robust.gradient_masks import GradientMask


class ANDMaskOptions(Options):
    agreement: Fraction = Field(default=1, description="tau: the least mean sign of the gradients")


class ANDMask(GradientMask):
    paper = "Parascandolo et al., Learning Explanations That Are Hard to Vary, ICLR 2021"
    Options = ANDMaskOptions
    space = {"agreement": uniform(0.5, 1)}
    options: ANDMaskOptions

    def mask(self, gradients: Tensor, agreement: Tensor) -> Tensor:
        return (agreement >= self.options.agreement).float()
