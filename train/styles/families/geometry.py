"""Families that move an image's content: another magnification, or another orientation."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional as F

from modekit.train.styles.families.family import StyleFamily, uniform

_MOST_ZOOM = 1.7


class Geometric(StyleFamily):
    """An affine map. Several are multiplied, so that an image is resampled once."""

    @abstractmethod
    def matrices(self, images: Tensor, strength: Tensor) -> Tensor:
        """`[n, 2, 2]`: from places in the result to places in the image, about its centre."""

    def forward(self, images: Tensor, strength: Tensor, providers: Tensor) -> Tensor:
        return warped(images, self.matrices(images, strength))


class Scale(Geometric):
    """From 1.7 times smaller to 1.7 times larger."""

    changes = ("size",)

    def matrices(self, images: Tensor, strength: Tensor) -> Tensor:
        factors = _MOST_ZOOM ** (strength * uniform(images, -1, 1))
        return factors[:, 0] * torch.eye(2, device=images.device)


class Turns(Geometric):
    """Any angle. Where the strength is lower, fewer images are turned."""

    changes = ("orientation",)

    def matrices(self, images: Tensor, strength: Tensor) -> Tensor:
        return rotations((uniform(images, 0, 1) < strength) * uniform(images, -math.pi, math.pi))


def rotations(angles: Tensor) -> Tensor:
    cosines, sines = angles.flatten().cos(), angles.flatten().sin()
    return torch.stack([cosines, -sines, sines, cosines], dim=1).view(-1, 2, 2)


def moved(images: Tensor, families: Iterable[Geometric]) -> Tensor:
    """Through all the families, at their full strength."""
    strength = images.new_ones(len(images), 1, 1, 1)
    matrices = [family.matrices(images, strength) for family in families]
    return warped(images, reduce(torch.matmul, matrices)) if matrices else images


def warped(images: Tensor, matrices: Tensor) -> Tensor:
    """What lies outside an image is its reflection."""
    height, width = images.shape[2:]
    square = matrices.clone()  # the grid's units differ between its axes
    square[:, 0, 1] *= height / width
    square[:, 1, 0] *= width / height
    grid = F.affine_grid(F.pad(square, (0, 1)), list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
