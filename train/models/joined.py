"""Several backbones side by side, as one."""

import re
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Size = tuple[int, int]

_OWN_SIZE = re.compile(r"@([1-9]\d{0,3})x([1-9]\d{0,3})$")


class Resize(nn.Module):
    """An antialiased bilinear resize as two matrix products, which every runtime has."""

    rows: Tensor
    columns: Tensor

    def __init__(self, before: Size, after: Size) -> None:
        super().__init__()
        for name, old, new in zip(("rows", "columns"), before, after, strict=True):
            identity = torch.eye(old)[None, None]
            matrix = F.interpolate(identity, (old, new), mode="bilinear", antialias=True)
            self.register_buffer(name, matrix[0, 0])

    def forward(self, images: Tensor) -> Tensor:
        return ((images @ self.columns).mT @ self.rows).mT


class Normalised(nn.Module):
    """A network with its own normalisation: from images in [0, 1] to features."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        network: nn.Module,
        mean: Tensor | Sequence[float],
        std: Tensor | Sequence[float],
        resize: Resize | None = None,
    ) -> None:
        super().__init__()
        self.register_buffer("mean", torch.as_tensor(mean).view(3, 1, 1))
        self.register_buffer("std", torch.as_tensor(std).view(3, 1, 1))
        self.network, self.resize = network, resize

    def forward(self, images: Tensor) -> Tensor:
        images = self.resize(images) if self.resize else images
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
    return [name for name, _ in sized_members(backbone)]


def sized_members(backbone: str) -> list[tuple[str, Size | None]]:
    """`clip+resnet18@128x128` has two, of which the second resizes the images for itself.

    In a path or a name on the hub, a plus sign is only a character.
    """
    if ":" in backbone or "+" not in backbone:
        return [(backbone, None)]
    found: list[tuple[str, Size | None]] = []
    for name in map(str.strip, backbone.split("+")):
        own = _OWN_SIZE.search(name)
        found.append((name[: own.start()], (int(own[1]), int(own[2]))) if own else (name, None))
    return found
