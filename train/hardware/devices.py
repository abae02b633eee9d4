"""Choosing the device and the precision."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from modekit.core.errors import InputError, ModekitError
from modekit.core.findings import Finding


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and "LOCAL_RANK" in os.environ:  # torchrun: a GPU for each process
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    if name != "cpu" and not name.startswith("cuda"):
        raise InputError(f"A run cannot use the device '{name}'. Choose from: auto, cpu, cuda.")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        cause = "sees no such GPU" if torch.version.cuda else "was built without CUDA"
        raise InputError(
            f"--device {name}: this torch {cause}. See 'modekit doctor', or use --device cpu."
        )
    return device


def free_memory(device: torch.device) -> int:
    """The bytes that an accelerator has free for data. The CPU reads its data where it lies."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """From pinned memory, the copy to a GPU does not make the host wait."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def hardware_name(device: torch.device) -> str:
    """A table compares the times of two runs only if this is the same for both."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    vectors, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    model = torch.cpu.get_capabilities()["cpu_name"]
    return f"{model} ({vectors}), {threads} thread{'s' * (threads > 1)}"


def uses_bfloat16(precision: str, device: torch.device) -> bool:
    """`auto` asks for hardware support: emulated, bfloat16 is many times slower than float32."""
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return bool(torch.cpu._is_avx512_bf16_supported())


@contextmanager
def memory_advice() -> Iterator[None]:
    """Turn running out of memory into a message with the options that help."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if exhausted or "can't allocate memory" in str(error) or "bad_alloc" in str(error):
            raise ModekitError(
                "Out of memory. Lower --batch-size or --size, or take a smaller --backbone. "
                "With MODE, --set share=0.5 halves the images in an update."
            ) from error
        raise


def torch_findings() -> list[Finding]:
    """What training can use on this machine."""
    cpu = "bf16" if uses_bfloat16("auto", torch.device("cpu")) else "fp32"
    threads = f"torch {torch.__version__}, {torch.get_num_threads()} threads, in {cpu}"
    works = torch.cuda.is_available()
    if works:
        detail = ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
    elif torch.version.cuda:
        detail = (
            f"This torch needs an NVIDIA GPU with a driver for CUDA {torch.version.cuda}, and sees "
            "none. See nvidia-smi and CUDA_VISIBLE_DEVICES; a container needs --gpus all."
        )
    else:
        detail = "This torch was built without CUDA. For a GPU, install a build from pytorch.org."
    return [Finding("training on cpu", True, threads), Finding("training on cuda", works, detail)]
