"""A trial: MODE-F that mixes at random for an epoch before it searches."""

from modekit.train import Batch
from modekit.train.engine.method import Losses
from modekit.train.methods.mode.mode_f import ModeF


class WarmUp(ModeF):
    def loss(self, batch: Batch) -> Losses:
        search = self.options.search if batch.epoch else "random"
        self.explorer.options = self.options.model_copy(update={"search": search})
        return super().loss(batch)
