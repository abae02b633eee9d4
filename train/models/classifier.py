"""The network that is trained and exported."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from modekit.core.data.dataset import name_key
from modekit.core.errors import InputError
from modekit.train.models.backbones import Backbone, build_backbone
from modekit.train.settings import ModelSettings


class Classifier(nn.Module):
    """Normalisation, a backbone, dropout and a linear head: from images in [0, 1] to logits."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, backbone: Backbone, features: int, classes: int, settings: ModelSettings
    ) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(backbone.mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(backbone.std).view(3, 1, 1))
        self.backbone = backbone.network
        self.dropout = nn.Dropout(settings.dropout)
        self.head = nn.Linear(features, classes)
        self.bfloat16_features = False
        self._freeze_batch_norm = settings.freeze_batch_norm

    def features(self, images: Tensor) -> Tensor:
        images = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        if not self.bfloat16_features:
            return self.backbone(images)
        with torch.autocast(images.device.type, torch.bfloat16):
            return self.backbone(images).float()

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.dropout(self.features(images)))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self._freeze_batch_norm:
            for module in self.modules():
                if isinstance(module, nn.modules.batchnorm._BatchNorm):
                    module.eval()
        return self

    @torch.no_grad()
    def inherit(self, other: "Classifier", theirs: Sequence[str], ours: Sequence[str]) -> list[str]:
        """Take over a backbone, and the head's rows for shared classes. Returns the new classes."""
        self.backbone.load_state_dict(other.backbone.state_dict())
        self.mean.copy_(other.mean)
        self.std.copy_(other.std)
        rows = {name_key(name): row for row, name in enumerate(theirs)}
        for row, name in enumerate(ours):
            if name_key(name) in rows:
                self.head.weight[row] = other.head.weight[rows[name_key(name)]]
                self.head.bias[row] = other.head.bias[rows[name_key(name)]]
        return [name for name in ours if name_key(name) not in rows]


def build_classifier(
    name: str, size: tuple[int, int], classes: int, settings: ModelSettings
) -> Classifier:
    backbone = build_backbone(name, size, settings.pretrained, settings.weights)
    try:
        with torch.no_grad():
            features = backbone.network.eval()(torch.zeros(1, 3, *size)).shape[1]
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"{name} cannot take images of {size[0]}x{size[1]}: {str(error)[:200]}. "
            "Choose another --size."
        ) from error
    classifier = Classifier(backbone, features, classes, settings)
    return classifier.to(memory_format=torch.channels_last).train()
