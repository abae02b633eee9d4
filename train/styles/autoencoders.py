"""Encoders and decoders for AdaIN: a light pair made here, and the VGG pair in circulation."""

from abc import ABC, abstractmethod
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from modekit.core.errors import InputError
from modekit.train.config.settings import ModelSettings
from modekit.train.models.backbones import build_backbone
from modekit.train.models.weights import read_weights

POOL, GROW = "pool", "grow"
_VGG_ENCODER = (3, 64, 64, POOL, 128, 128, POOL, 256, 256, 256, 256, POOL, 512)
_VGG_DECODER = (512, 256, GROW, 256, 256, 256, 128, GROW, 128, 64, GROW, 64, 3)


class Encoder(nn.Module, ABC):
    """A fixed network, which stays in evaluation mode."""

    @abstractmethod
    def forward(self, images: Tensor) -> list[Tensor]:
        """Feature maps of images in [0, 1], the deepest last."""

    def train(self, mode: bool = True) -> Self:
        return super().train(False)


class ResNetEncoder(Encoder):
    """ResNet-18's stem and first stage: 128 channels at a quarter of the size.

    Max pooling forgets where an edge lay, and no decoder can put it back. So half of the
    channels are the stem's, sampled before the pooling.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, pretrained: bool) -> None:
        super().__init__()
        backbone = build_backbone("resnet18", (64, 64), ModelSettings(pretrained=pretrained))
        resnet: Any = backbone.network
        self.register_buffer("mean", torch.tensor(backbone.mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(backbone.std).view(3, 1, 1))
        self.stem = nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1)
        self.pool, self.stage = resnet.maxpool, resnet.layer1
        self.eval()

    def forward(self, images: Tensor) -> list[Tensor]:
        images = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        stem = self.stem(images)
        pooled = self.pool(stem)
        return [pooled, torch.cat([stem[..., ::2, ::2], self.stage(pooled)], dim=1)]


def light_decoder() -> nn.Sequential:
    """Inverts `ResNetEncoder`, for about a quarter of the arithmetic of a ResNet-18."""

    def conv(inputs: int, outputs: int) -> nn.Conv2d:
        return nn.Conv2d(inputs, outputs, 3, padding=1)

    def doubling(inputs: int, outputs: int) -> list[nn.Module]:
        layer = conv(inputs, 4 * outputs)
        for weights in layer.parameters():  # four equal pixels at first: no checkerboard
            weights.data.copy_(weights.data[::4].repeat_interleave(4, dim=0))
        return [layer, nn.PixelShuffle(2)]

    relu = nn.ReLU(inplace=True)
    return nn.Sequential(
        *(nn.Conv2d(128, 64, 1), conv(64, 64), relu),
        *(*doubling(64, 24), relu, conv(24, 24), relu),
        *doubling(24, 3),
    )


class VGGEncoder(Encoder):
    """A 1x1 convolution, then VGG-19 up to relu4_1, as in `vgg_normalised.pth`."""

    def __init__(self, weights: str | None) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 3, 1), *_vgg_layers(_VGG_ENCODER))
        _load("encoder", self.layers, weights)

    def forward(self, images: Tensor) -> list[Tensor]:
        return [self.layers(images.contiguous(memory_format=torch.channels_last))]


def vgg_decoder(weights: str | None) -> nn.Sequential:
    decoder = nn.Sequential(*_vgg_layers(_VGG_DECODER)[:-1])
    _load("decoder", decoder, weights)
    return decoder


def _vgg_layers(plan: tuple[Any, ...]) -> list[nn.Module]:
    widths = pairwise(width for width in plan if width not in (POOL, GROW))
    layers: list[nn.Module] = []
    for item in plan[1:]:
        if item == POOL:
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
        elif item == GROW:
            layers.append(nn.Upsample(scale_factor=2))
        else:
            layers += [nn.ReflectionPad2d(1), nn.Conv2d(*next(widths), 3), nn.ReLU(inplace=True)]
    return layers


def _load(role: str, network: nn.Module, path: str | None) -> None:
    """The encoder's file holds deeper layers too, which are passed over."""
    if path is None:
        return
    given = read_weights(path)
    for name, needed in network.state_dict().items():
        shape = getattr(given.get(name), "shape", None)
        if shape != needed.shape:
            found = "lacks it" if shape is None else f"has {list(shape)}"
            raise InputError(
                f"{role}={path} is not AdaIN's {role}: '{name}' must be {list(needed.shape)}, "
                f"and the file {found}."
            )
        needed.copy_(given[name])
