"""MODE-X on images that grow from half their size to all of it during a run."""

from dataclasses import replace

from torch.nn import functional as F

from modekit.train import Batch, Setup
from modekit.train.engine.method import Losses
from modekit.train.methods.mode.mode_x import ModeX


class Growing(ModeX):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._side, self._steps = setup.size[0], setup.settings.steps or 1

    def loss(self, batch: Batch) -> Losses:
        side = 32 * round(self._side * (1 + batch.step / self._steps) / 64)
        images = F.interpolate(batch.images, (side, side), mode="bilinear", antialias=True)
        return super().loss(replace(batch, images=images))
