"""The paper's G: an image is a style and a content."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor, nn

Mixer = Callable[[Tensor], Tensor]


class StyleMechanism(nn.Module, ABC):
    """Splits images into style and content, and renders any style on any content.

    Images are `[n, 3, height, width]` in [0, 1]. A style is one vector for each image. Styles
    are mixed linearly, and the Euclidean distance between two is the cost c of Theorem 2.
    """

    @abstractmethod
    def split(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The styles `[n, dimensions]` and the contents `[n, ...]`."""

    @abstractmethod
    def render(self, style: Tensor, content: Tensor) -> Tensor:
        """Images. The exact search and the bound need this to be differentiable in the style."""

    def mixer(self, styles: Tensor, content: Tensor) -> Mixer:
        """The function from alpha `[n, slots]` to images, for styles `[n, slots, dimensions]`."""
        return lambda alpha: self.render(mix(alpha, styles), content)

    def prepare(self, sample: Callable[[int], Tensor]) -> None:
        """Learn what is needed, once, before training. `sample(n)` draws n training images."""


def mix(alpha: Tensor, slots: Tensor) -> Tensor:
    """The sum of `[n, slots, d]` with the weights `[n, slots]`."""
    return torch.bmm(alpha[:, None], slots)[:, 0]
