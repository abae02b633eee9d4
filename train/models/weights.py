"""Reading files of weights, with errors that name the file."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from modekit.core.errors import InputError


def read_weights(path: str, wanted: Callable[[str], bool] = lambda _: True) -> dict[str, Tensor]:
    """A state dict from a file, or a part of it, without running any code from it."""
    with reading_weights(path):
        if path.endswith(".safetensors"):
            with safe_open(path, "pt") as file:
                return {name: file.get_tensor(name) for name in filter(wanted, file.keys())}
        weights = dict(torch.load(path, map_location="cpu", weights_only=True))
        return {name: weights[name] for name in filter(wanted, weights)}


@contextmanager
def reading_weights(path: object) -> Iterator[None]:
    """Name the file, and the cause, where weights cannot be read or do not fit."""
    try:
        yield
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} holds more than plain tensors, or is no weights file. Opening it could run "
            "code, so it is refused. Save the state dict alone, or as safetensors."
        ) from error
    except (OSError, RuntimeError, SafetensorError, EOFError, ValueError, TypeError, KeyError) as e:
        cause = " ".join(str(e).split())[:300] or type(e).__name__
        raise InputError(f"Cannot use the weights in {path}: {cause}") from e
