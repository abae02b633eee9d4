"""Each feature map's mean and deviation, and modules that change them while training."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn


def moments(maps: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """`[n, channels, 1, 1]` each, in float32, from the unbiased variance."""
    maps = maps.float()
    mean = maps.mean((2, 3), keepdim=True)
    freedom = max(1, maps.shape[2] * maps.shape[3] - 1)
    return mean, ((maps - mean).square().sum((2, 3), keepdim=True) / freedom + epsilon).sqrt()


def restyle(maps: Tensor, old: tuple[Tensor, Tensor], new: tuple[Tensor, Tensor]) -> Tensor:
    """Give maps with the `old` mean and deviation the `new` ones, in one pass over them."""
    scale = new[1] / old[1]
    return torch.addcmul(new[0] - scale * old[0], maps, scale).to(maps.dtype)


def shuffled(*tensors: Tensor) -> tuple[Tensor, ...]:
    order = torch.randperm(len(tensors[0]), device=tensors[0].device)
    return tuple(tensor[order] for tensor in tensors)


def beta_weights(alpha: float, count: int, device: torch.device) -> Tensor:
    shape = torch.full((count,), alpha, dtype=torch.float32, device=device)
    return torch.distributions.Beta(shape, shape, validate_args=False).sample()


class RandomPerturbation(nn.Module, ABC):
    """Perturbs a training batch with some chance, and nothing at test time."""

    def __init__(self, chance: float) -> None:
        super().__init__()
        self.chance = chance

    @abstractmethod
    def perturb(self, maps: Tensor) -> Tensor: ...

    def forward(self, maps: Tensor) -> Tensor:
        return self.perturb(maps) if self.training and torch.rand(()) < self.chance else maps
