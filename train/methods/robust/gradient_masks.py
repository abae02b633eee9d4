"""What AND-mask and SAND-mask share: keep a weight's gradient where the domains agree on it."""

from abc import abstractmethod

import torch
from torch import Tensor

from modekit.train.data.examples import Batch
from modekit.train.engine.method import Losses
from modekit.train.engine.update import Updater
from modekit.train.methods.shared.by_domain import ByDomain


class GradientMask(ByDomain):
    @abstractmethod
    def mask(self, gradients: Tensor, agreement: Tensor) -> Tensor:
        """From `[domains, ...]` and the size of their mean sign to a factor for each weight."""

    def loss(self, batch: Batch) -> Losses:
        risks = [part.risk(self.classifier(part.images)) for part in self.parts(batch)]
        return {"loss": torch.stack(risks).mean()}

    def step(self, batch: Batch, update: Updater) -> Losses:
        risks, by_domain = [], []
        for part in self.parts(batch):
            risks.append(part.risk(self.classifier(part.images)))
            by_domain.append(update.gradients(risks[-1]))
        masked = {}
        for weight in by_domain[0]:
            gradients = torch.stack([each[weight] for each in by_domain])
            mask = self.mask(gradients, gradients.sign().mean(0).abs())
            masked[weight] = mask * gradients.mean(0) / (mask.mean() + 1e-10)
        update.apply(masked)
        return {"loss": torch.stack(risks).mean()}
