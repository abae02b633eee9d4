"""Trials of MODE with something on top."""

from collections.abc import Callable

from torch import Tensor

from modekit.train import Batch, Explorer, FourierStyle, Setup
from modekit.train.engine.method import Losses
from modekit.train.methods.mixstyle import MixStatistics
from modekit.train.methods.mode_a import ModeA
from modekit.train.methods.mode_f import ModeF


class WithMixStyle(ModeF):
    """MODE-F, with MixStyle's default modules in the network."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        for site in self.classifier.find_sites(["stage1", "stage2", "stage3"]):
            self.classifier.insert(site, MixStatistics(chance=0.5, alpha=0.1))


class Both(ModeA):
    """MODE-A and MODE-F, a step each in turn."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.adain = self.explorer
        self.fourier = Explorer(FourierStyle(setup.size), self.options, setup.size, setup.domains)

    def prepare(self, sample: Callable[[int], Tensor]) -> None:
        self.adain.prepare(sample)
        self.fourier.prepare(sample)

    def loss(self, batch: Batch) -> Losses:
        self.explorer = self.fourier if batch.step % 2 else self.adain
        return super().loss(batch)
