"""What a family of styles is, and the operations that several families share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class StyleFamily(nn.Module, ABC):
    """Gives each image a random style of one kind.

    `changes` holds what it does not preserve, for the setting `keep`: "colour", "texture",
    "orientation" or "size".
    """

    changes: ClassVar[Collection[str]] = ("colour", "texture")

    @abstractmethod
    def forward(self, images: Tensor, strength: Tensor, providers: Tensor) -> Tensor:
        """Restyle images, each by draws of its own from torch's global generator.

        Args:
            images: `[n, 3, height, width]` in [0, 1].
            strength: `[n, 1, 1, 1]`, from 0, which changes nothing, to 1.
            providers: Another image for each, whose style it may take.

        Returns:
            Images of the same shape. They are then clamped to [0, 1].
        """

    def prepare(self, sample: Callable[[int], Tensor]) -> None:
        """Learn what is needed, once, before training. `sample(n)` draws n training images."""


def uniform(images: Tensor, low: float, high: float, channels: int = 1) -> Tensor:
    """A draw for each image, which broadcasts over its pixels."""
    return images.new_empty(len(images), channels, 1, 1).uniform_(low, high)


def standardised(images: Tensor) -> Tensor:
    """Each channel with mean 0 and deviation 1. A flat one becomes 0."""
    return F.instance_norm(images, eps=1e-5)


def filtered(images: Tensor, kernels: Tensor) -> Tensor:
    """Convolve each image with its own kernel `[outputs, inputs in a group, height, width]`."""
    count, channels = images.shape[:2]
    rows, columns = (side // 2 for side in kernels.shape[-2:])
    padded = F.pad(images, (columns, columns, rows, rows), mode="replicate")
    groups = count * channels // kernels.shape[2]
    result = F.conv2d(padded.flatten(0, 1)[None], kernels.flatten(0, 1), groups=groups)
    return result[0].unflatten(0, (count, -1))


def blurred(images: Tensor, sigma: Tensor, largest_sigma: float) -> Tensor:
    """A Gaussian blur. `sigma` is `[n, 1 or 2, 1, 1]`: for both axes, or for each."""
    radius = math.ceil(2.5 * largest_sigma)
    offsets = torch.arange(-radius, radius + 1, device=images.device)
    taps = (-0.5 * (offsets / sigma.clamp(min=1e-3)).square()).softmax(dim=3)
    taps = taps[:, :, None, None].expand(-1, 2, images.shape[1], -1, -1, -1)
    return filtered(filtered(images, taps[:, 0].mT), taps[:, 1])
