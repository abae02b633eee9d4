"""Several backbones side by side, as one."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn


class Normalised(nn.Module):
    """A network with its own normalisation: from images in [0, 1] to features."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, network: nn.Module, mean: Tensor | Sequence[float], std: Tensor | Sequence[float]
    ) -> None:
        super().__init__()
        self.register_buffer("mean", torch.as_tensor(mean).view(3, 1, 1))
        self.register_buffer("std", torch.as_tensor(std).view(3, 1, 1))
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        images = (images - self.mean) / self.std
        return self.network(images.contiguous(memory_format=torch.channels_last))


class Joined(nn.Module):
    """The members' features, concatenated. A linear head on them can average a head on each."""

    def __init__(self, members: Iterable[Normalised]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([member(images) for member in self.members], dim=1)


def member_names(backbone: str) -> list[str]:
    """`clip+dinov2` has two. In a path or a name on the hub, a plus sign is only a character."""
    return [backbone] if ":" in backbone else [name.strip() for name in backbone.split("+")]
