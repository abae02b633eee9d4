"""The rival that a user would write: ERM with torchvision's TrivialAugment."""

from dataclasses import replace

import torch
from torchvision.transforms import v2

from modekit.train import Batch
from modekit.train.engine.method import Losses
from modekit.train.methods.erm import ERM

_AUGMENT = v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR)


class Trivial(ERM):
    def loss(self, batch: Batch) -> Losses:
        images = torch.stack([_AUGMENT(image) for image in batch.images])
        return super().loss(replace(batch, images=images))
