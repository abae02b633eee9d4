"""Several processes that train one model, as torchrun starts them. Alone, all of this is free.

DistributedDataParallel is not used, as its hooks assume one backward pass over all the
parameters for each forward pass.
"""

import logging
import os
import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from modekit.core.console import log
from modekit.core.errors import InputError

T = TypeVar("T")

_PATIENCE = timedelta(days=1)  # the others wait while one decodes; torchrun notices the dead


def launched() -> bool:
    return "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def is_main_process() -> bool:
    """Whether this is the one process that writes and speaks."""
    return not launched() or os.environ["RANK"] == "0"


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    if not launched() or world_size() > 1:
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    nccl = device.type == "cuda" and dist.is_nccl_available()  # Windows has none
    dist.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo", timeout=_PATIENCE)
    level = log.level
    if not is_main_process():
        log.setLevel(logging.ERROR)
    try:
        if device.type == "cuda":
            _refuse_shared_gpus(device)
        yield
    finally:
        log.setLevel(level)
        dist.destroy_process_group()


def _refuse_shared_gpus(device: torch.device) -> None:
    gpus = all_gather((socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES"), device.index))
    if len(set(gpus)) < len(gpus):
        raise InputError(
            f"--device {device} would put several of torchrun's processes on one GPU. Give "
            "--device cuda for a GPU each, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )


def all_gather(value: T) -> list[T]:
    """Each process's value, once all have got here."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def any_rank(*flags: bool) -> list[bool]:
    """For each flag, whether some process has it set. No GPU is waited for."""
    if world_size() == 1:
        return list(flags)
    counts = torch.tensor(flags, dtype=torch.int32)
    dist.all_reduce(counts)
    return counts.bool().tolist()


def gathered(part: Tensor) -> Tensor:
    """The rows of every process, for a loss that needs the whole batch.

    Each process then computes the same loss, but its gradient for its own rows alone. That is
    scaled up here, as the update takes the mean over the processes.
    """
    if world_size() == 1:
        return part
    parts = [
        torch.empty_like(part, memory_format=torch.contiguous_format) for _ in range(world_size())
    ]
    dist.all_gather(parts, part.detach().contiguous())
    if part.requires_grad:
        parts[rank()] = part.detach() + world_size() * (part - part.detach())
    return torch.cat(parts)


@torch.no_grad()
def average(tensors: Sequence[Tensor]) -> None:
    if world_size() > 1 and tensors:
        with _flattened(tensors) as flat:
            dist.all_reduce(flat)
            flat /= world_size()


@torch.no_grad()
def broadcast(tensors: Iterable[Tensor]) -> None:
    if world_size() > 1 and (
        floats := [tensor for tensor in tensors if tensor.is_floating_point()]
    ):
        with _flattened(floats) as flat:
            dist.broadcast(flat, 0)


@contextmanager
def _flattened(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """One message in place of many."""
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
    yield flat
    for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))
