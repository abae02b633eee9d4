"""The optimisers, their schedule, and the one place where a loss becomes new weights."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from pydantic import ValidationError
from timm.optim import param_groups_layer_decay
from torch import Tensor, nn

from modekit.core.errors import InputError, explain, unknown
from modekit.train.config.settings import OptimizerSettings, Weight
from modekit.train.hardware import distributed

MAIN = "main"

Gradients = dict[Tensor, Tensor]  # for each parameter that a loss depends on

# The schedule is the run's, and the same for all its optimisers.
_CHANGEABLE = ("name", "lr", "weight_decay", "backbone_factor", "momentum", "beta2")


class _Changed(OptimizerSettings):
    lr: Weight = 0  # one optimiser may stand still


@dataclass(frozen=True)
class Trained:
    """What one optimiser moves.

    Attributes:
        parameters: Those that it moves.
        changes: How it differs from the run's `optimizer` settings, in `name`, `lr`,
            `weight_decay`, `backbone_factor`, `momentum` or `beta2`.

    Raises:
        InputError: A change has another key, or a value that the setting cannot take.
    """

    parameters: Iterable[nn.Parameter]
    changes: Mapping[str, object] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.settings(OptimizerSettings())

    def settings(self, run: OptimizerSettings) -> OptimizerSettings:
        for key in self.changes:
            if key not in _CHANGEABLE:
                raise unknown("setting of an optimiser", key, _CHANGEABLE)
        try:
            return _Changed.model_validate(run.model_dump() | dict(self.changes))
        except ValidationError as error:
            raise InputError(f"Bad setting of an optimiser: {explain(error)}.") from error


def lr_factor(settings: OptimizerSettings, step: int, steps: int, per_epoch: int) -> float:
    """The learning rate at a step, as a part of its peak."""
    if settings.schedule == "constant":
        return 1
    if settings.schedule == "step":
        return settings.decay ** (step // (per_epoch * settings.decay_every))
    rise = int(settings.warmup * steps) if settings.schedule == "one-cycle" else 0
    if step < rise:
        return (step + 1) / rise
    return (1 + math.cos(math.pi * (step - rise) / (steps - rise))) / 2


def layer_factors(backbone: nn.Module, decay: float) -> dict[nn.Parameter, float]:
    """Layer-wise decay of the learning rate: each layer has `decay` times that of the next."""
    factors = dict.fromkeys(backbone.parameters(), 1.0)
    groups = param_groups_layer_decay(backbone, layer_decay=decay) if decay < 1 else []
    return factors | {p: group["lr_scale"] for group in groups for p in group["params"]}


class Updater:
    """A method's optimisers. `update(loss, name)` lowers a loss by one step of the one named.

    That is `update.apply(update.gradients(loss, name), name)`. A method may change or combine
    gradients between the two. Any name that `optimizers()` did not give raises `InputError`.
    """

    def __init__(
        self,
        parts: Mapping[str, Trained],
        settings: OptimizerSettings,
        backbones: Mapping[nn.Parameter, float],
    ) -> None:
        self._optimizers = {
            name: _build(part.parameters, part.settings(settings), backbones)
            for name, part in parts.items()
        }

    def __call__(self, loss: Tensor, name: str = MAIN) -> None:
        self.apply(self.gradients(loss, name), name)

    def gradients(self, loss: Tensor, name: str = MAIN, *, retain_graph: bool = False) -> Gradients:
        """The gradient for each of an optimiser's parameters, as the mean over all processes."""
        optimizer = self._find(name)
        parameters = _parameters(optimizer)
        loss.backward(inputs=parameters, retain_graph=retain_graph)  # and none for the others
        gradients = {p: p.grad for p in parameters if p.grad is not None}
        optimizer.zero_grad()
        distributed.average(list(gradients.values()))
        return gradients

    def apply(self, gradients: Gradients, name: str = MAIN) -> None:
        """One step of an optimiser. A parameter without a gradient stays as it is."""
        optimizer = self._find(name)
        for parameter in _parameters(optimizer):
            gradient = gradients.get(parameter)
            parameter.grad = None if gradient is None else _laid_out_as(parameter, gradient)
        optimizer.step()
        optimizer.zero_grad()

    def forget(self, name: str = MAIN) -> None:
        """Drop an optimiser's moments, for when the scale of its loss jumps."""
        self._find(name).state.clear()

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
                if value.shape == parameter.shape:
                    value = _laid_out_as(parameter, value)
                state.setdefault(int(index), {})[slot] = value
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})

    def _find(self, name: str) -> torch.optim.Optimizer:
        if name not in self._optimizers:
            raise unknown("optimiser", name, self._optimizers)
        return self._optimizers[name]


def _laid_out_as(parameter: Tensor, values: Tensor) -> Tensor:
    """Fused kernels read all of a parameter's tensors in that parameter's memory layout."""
    same = (values.stride(), values.device) == (parameter.stride(), parameter.device)
    return values if same else torch.empty_like(parameter).copy_(values)


def _parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _build(
    parameters: Iterable[nn.Parameter],
    settings: OptimizerSettings,
    backbones: Mapping[nn.Parameter, float],
) -> torch.optim.Optimizer:
    by_rate: dict[float, list[nn.Parameter]] = {}
    for parameter in parameters:
        if parameter.requires_grad:
            factor = (
                backbones[parameter] * (settings.backbone_factor or 1)
                if parameter in backbones
                else 1
            )
            by_rate.setdefault(factor * settings.lr, []).append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": members, "lr": rate, "peak": rate} for rate, members in by_rate.items()
    ]
    decay = settings.weight_decay
    if settings.name == "sgd":
        return torch.optim.SGD(groups, momentum=settings.momentum, weight_decay=decay)
    adam = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
    return adam(groups, betas=(settings.momentum, settings.beta2), weight_decay=decay, fused=True)
