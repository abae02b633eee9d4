"""What FACT and CIRL both do: mix amplitude spectra at random, and ramp a weight up."""

import math

import torch
from pydantic import Field
from torch import Tensor

from modekit.train.config.settings import Fraction, Options
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Method, Setup
from modekit.train.styles.fourier import FourierStyle


class AmplitudeOptions(Options):
    mix: Fraction = Field(default=1, description="eta: the most of an amplitude that is replaced")
    ramp_epochs: int = Field(
        default=5, ge=0, description="until the extra loss has its full weight"
    )


class AmplitudeMixing(Method):
    options: AmplitudeOptions

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.fourier = FourierStyle(setup.size)

    def views(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The images, then each with some of its neighbour's amplitude; and the labels of all."""
        amplitudes, phases = self.fourier.split(batch.images)
        weights = self.options.mix * torch.rand_like(amplitudes[:, :1])
        mixed = self.fourier.render(amplitudes.lerp(amplitudes.roll(1, 0), weights), phases)
        return torch.cat([batch.images, mixed.clamp(0, 1)]), batch.labels.repeat(2)

    def ramp(self, epoch: int) -> float:
        """The Gaussian rise of Laine and Aila."""
        length = self.options.ramp_epochs
        return math.exp(-5 * (1 - epoch / length) ** 2) if epoch < length else 1
