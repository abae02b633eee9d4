"""A run's curves as TensorBoard logs."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from modekit.core.errors import InputError


def require_tensorboard() -> None:
    if not find_spec("tensorboard"):
        raise InputError("TensorBoard is not installed: pip install 'modekit[tensorboard]'.")


class Board:
    """What an earlier process logged past `step` is hidden, since those steps are taken again."""

    def __init__(self, folder: Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder), purge_step=step + 1)

    def add(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()
