"""A trial: MODE-A and MODE-F, a step each in turn."""

from collections.abc import Callable

from torch import Tensor

from modekit.train import Batch, Explorer, FourierStyle, Setup
from modekit.train.engine.method import Losses
from modekit.train.methods.mode_a import ModeA


class Both(ModeA):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.adain = self.explorer
        self.fourier = Explorer(FourierStyle(setup.size), self.options, setup.size, setup.domains)

    def prepare(self, sample: Callable[[int], Tensor]) -> None:
        self.adain.prepare(sample)
        self.fourier.prepare(sample)

    def loss(self, batch: Batch) -> Losses:
        self.explorer = self.fourier if batch.step % 2 else self.adain
        losses = super().loss(batch)
        self.explorer = self.adain  # a checkpoint has the same names after any step
        return losses
