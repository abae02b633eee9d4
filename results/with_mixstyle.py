"""A trial: MODE-F, with MixStyle's default modules in the network."""

from modekit.train import Setup
from modekit.train.methods.augmentation.mixstyle import MixStatistics
from modekit.train.methods.mode.mode_f import ModeF


class WithMixStyle(ModeF):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        for site in self.classifier.find_points(["stage1", "stage2", "stage3"]):
            self.classifier.insert(site, MixStatistics(chance=0.5, alpha=0.1))
