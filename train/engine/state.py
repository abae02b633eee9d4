"""How far a run has come, and the one file from which it resumes."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from modekit.core.errors import ModekitError
from modekit.core.files import replacing
from modekit.train.models.weights import reading_weights


@dataclass
class Progress:
    """`series` holds a value for every step, and `evaluations` a row for every evaluation."""

    step: int = 0
    series: dict[str, list[float]] = field(default_factory=dict)
    evaluations: list[dict[str, float]] = field(default_factory=list)
    best_step: int = 0
    best_score: float = -1
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    averaged_from: int | None = None


class Diverged(ArithmeticError):
    """A loss or a weight is NaN or infinite."""


def require_finite(finite: bool) -> None:
    if not finite:
        raise Diverged


class Stateful(Protocol):
    def tensors(self) -> dict[str, Tensor]: ...

    def restore(self, tensors: Mapping[str, Tensor]) -> None: ...


def snapshot(module: nn.Module) -> dict[str, Tensor]:
    return {name: value.to("cpu", copy=True) for name, value in module.state_dict().items()}


def save_tensors(path: Path, tensors: Mapping[str, Tensor], note: object = None) -> None:
    packed, storages = {}, set()
    for name, tensor in tensors.items():  # safetensors refuses tied weights, so those are copied
        tensor = tensor.cpu()
        storage = tensor.untyped_storage().data_ptr()
        packed[name] = (tensor.clone() if storage in storages else tensor).contiguous()
        storages.add(storage)
    with replacing(path) as partial:
        mode = _new_file_mode(partial)
        try:
            save_file(packed, partial, None if note is None else {"modekit": json.dumps(note)})
        except SafetensorError as error:
            raise ModekitError(f"Cannot write {path}: {error}. Is the disk full?") from error
        partial.chmod(mode)


def _new_file_mode(path: Path) -> int:
    """The permissions that the user's umask gives. safetensors alone would make a file private."""
    path.touch()
    return path.stat().st_mode


def save_state(
    path: Path, method: nn.Module, others: Mapping[str, Stateful], progress: Progress
) -> None:
    parts = {
        "method": method.state_dict(),
        **{name: other.tensors() for name, other in others.items()},
        "best": progress.best_weights,
        "series": {k: torch.tensor(v, dtype=torch.float64) for k, v in progress.series.items()},
    }
    tensors = {f"{part}/{k}": v for part, group in parts.items() for k, v in group.items()}
    counters = ("step", "evaluations", "best_step", "best_score")
    save_tensors(path, tensors, {name: getattr(progress, name) for name in counters})


def load_state(path: Path, method: nn.Module, others: Mapping[str, Stateful]) -> Progress:
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    with reading_weights(path), safe_open(path, "pt") as file:
        for key in file.keys():  # noqa: SIM118 (not a dict)
            part, name = key.split("/", 1)
            parts[part][name] = file.get_tensor(key).clone()
        method.load_state_dict(parts["method"])
        for name, other in others.items():
            other.restore(parts[name])
        series = {name: values.tolist() for name, values in parts["series"].items()}
        counters = json.loads(file.metadata()["modekit"])
        return Progress(**counters, series=series, best_weights=parts["best"])
