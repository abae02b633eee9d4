"""The optimisers, their schedule, and the one place where a loss becomes new weights."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from modekit.train import distributed
from modekit.train.settings import OptimizerSettings

MAIN = "main"


@dataclass(frozen=True)
class Trained:
    """What one optimiser moves, and how it differs from the run's `optimizer` settings."""

    parameters: Iterable[nn.Parameter]
    changes: Mapping[str, object] = field(default_factory=dict)


def rate_factor(settings: OptimizerSettings, step: int, steps: int, per_epoch: int) -> float:
    """The learning rate at a step, as a part of its peak."""
    if settings.schedule == "constant":
        return 1
    if settings.schedule == "step":
        return settings.decay ** (step // (per_epoch * settings.decay_every))
    rise = int(settings.warmup * steps) if settings.schedule == "one-cycle" else 0
    if step < rise:
        return (step + 1) / rise
    return (1 + math.cos(math.pi * (step - rise) / (steps - rise))) / 2


class Updater:
    """`update(loss, name)` lowers a loss by one step of the optimiser of that name."""

    def __init__(
        self,
        parts: Mapping[str, Trained],
        settings: OptimizerSettings,
        backbones: Iterable[nn.Parameter],
    ) -> None:
        slow = set(backbones)
        self._optimizers = {
            name: _build(part.parameters, settings.model_copy(update=part.changes), slow)
            for name, part in parts.items()
        }

    def __call__(self, loss: Tensor, name: str = MAIN) -> None:
        optimizer = self._optimizers[name]
        parameters = _parameters(optimizer)
        loss.backward(inputs=parameters)  # and no gradient that only another optimiser could use
        distributed.average([p.grad for p in parameters if p.grad is not None])
        optimizer.step()
        optimizer.zero_grad()

    def forget(self, name: str = MAIN) -> None:
        """Drop an optimiser's moments, for when the scale of its loss jumps."""
        self._optimizers[name].state.clear()

    def scale_rates(self, factor: float) -> None:
        for optimizer in self._optimizers.values():
            for group in optimizer.param_groups:
                group["lr"] = factor * group["peak"]

    def tensors(self) -> dict[str, Tensor]:
        return {
            f"{name}/{index}/{slot}": value
            for name, optimizer in self._optimizers.items()
            for index, slots in optimizer.state_dict()["state"].items()
            for slot, value in slots.items()
        }

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        for name, optimizer in self._optimizers.items():
            parameters = _parameters(optimizer)
            state: dict[int, dict[str, Tensor]] = {}
            for key, value in tensors.items():
                owner, index, slot = key.rsplit("/", 2)
                if owner != name:
                    continue
                parameter = parameters[int(index)]
                if value.shape == parameter.shape:  # fused kernels need its memory layout
                    value = torch.empty_like(parameter).copy_(value)
                state.setdefault(int(index), {})[slot] = value
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def _parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _build(
    parameters: Iterable[nn.Parameter], settings: OptimizerSettings, slow: set[nn.Parameter]
) -> torch.optim.Optimizer:
    by_rate: dict[float, list[nn.Parameter]] = {}
    for parameter in parameters:
        if parameter.requires_grad:
            factor = (settings.backbone_factor or 1) if parameter in slow else 1
            by_rate.setdefault(factor * settings.lr, []).append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": members, "lr": rate, "peak": rate} for rate, members in by_rate.items()
    ]
    decay = settings.weight_decay
    if settings.name == "sgd":
        return torch.optim.SGD(groups, momentum=settings.momentum, weight_decay=decay)
    adam = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
    return adam(groups, betas=(settings.momentum, settings.beta2), weight_decay=decay, fused=True)
