"""The optimiser, its schedule, and the one place where a loss becomes new weights."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from modekit.train.settings import OptimizerSettings


def learning_rate(settings: OptimizerSettings, step: int, steps: int, per_epoch: int) -> float:
    if settings.schedule == "constant":
        return settings.lr
    if settings.schedule == "step":
        return settings.lr * settings.decay ** (step // (per_epoch * settings.decay_every))
    rise = int(settings.warmup * steps) if settings.schedule == "one-cycle" else 0
    if step < rise:
        return settings.lr * (step + 1) / rise
    return settings.lr * (1 + math.cos(math.pi * (step - rise) / (steps - rise))) / 2


class Updater:
    def __init__(self, parameters: Iterable[nn.Parameter], settings: OptimizerSettings) -> None:
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        lr, decay = settings.lr, settings.weight_decay
        self._optimizer: torch.optim.Optimizer
        if settings.name == "sgd":
            self._optimizer = torch.optim.SGD(trained, lr, settings.momentum, weight_decay=decay)
        else:
            adam = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
            betas = (settings.momentum, 0.999)
            self._optimizer = adam(trained, lr, betas, weight_decay=decay, fused=True)

    def __call__(self, loss: Tensor) -> None:
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def set_rate(self, rate: float) -> None:
        self._optimizer.param_groups[0]["lr"] = rate

    def tensors(self) -> dict[str, Tensor]:
        state = self._optimizer.state_dict()["state"]
        return {f"{i}.{name}": value for i, slots in state.items() for name, value in slots.items()}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        parameters = self._optimizer.param_groups[0]["params"]
        state: dict[int, dict[str, Tensor]] = {}
        for key, value in tensors.items():
            index, name = key.split(".", 1)
            parameter = parameters[int(index)]
            if value.shape == parameter.shape:  # fused kernels need the parameter's memory layout
                value = torch.empty_like(parameter).copy_(value)
            state.setdefault(int(index), {})[name] = value
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})
