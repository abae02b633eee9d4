"""Choosing the device and the precision."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from modekit.core.console import log
from modekit.core.errors import InputError, ModekitError
from modekit.core.findings import Finding
from modekit.train.hardware import distributed


def choose_device(name: str) -> torch.device:
    """`auto` takes a GPU that works, and says why it passes over one that does not."""
    if name not in ("auto", "cpu") and not re.fullmatch(r"cuda(:\d+)?", name):
        raise InputError(f"A run cannot use the device '{name}'. Choose from: auto, cpu, cuda.")
    if name == "cpu" or (name == "auto" and not torch.cuda.device_count()):
        return torch.device("cpu")
    device = torch.device("cuda" if name == "auto" else name)
    if device.index is None and "LOCAL_RANK" in os.environ:  # torchrun: a GPU for each process
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    if (obstacle := cuda_obstacle(device)) is None:
        return device
    if name != "auto" or distributed.launched():  # the processes must not differ in their device
        raise InputError(f"Cannot run on {device}. {obstacle} Or use --device cpu.")
    log.warning("Running on the CPU, as the GPU cannot be used. %s", obstacle)
    return torch.device("cpu")


def cuda_obstacle(device: torch.device) -> str | None:
    """Why torch cannot use a GPU, if it cannot. A card that it counts may still have no kernels."""
    if not torch.version.cuda and not torch.version.hip:
        return "This torch was built without CUDA. For a GPU, install a build from pytorch.org."
    if (device.index or 0) >= torch.cuda.device_count():
        return (
            f"This torch sees {torch.cuda.device_count() or 'no'} GPUs. See nvidia-smi and "
            "CUDA_VISIBLE_DEVICES; a container needs --gpus all."
        )
    try:
        _convolve(device)
    except RuntimeError as error:
        cause = str(error).splitlines()[0].split(" Please ")[0].rstrip(".")
        return (
            f"{cause}. This torch is built for CUDA {torch.version.cuda}: update the driver, or "
            "install a build from pytorch.org that fits the driver and the card."
        )
    return None


def _convolve(device: torch.device) -> None:
    ones = torch.ones(1, 1, 3, 3, device=device)
    torch.conv2d(ones, ones).item()


@contextmanager
def tuned_convolutions() -> Iterator[None]:
    """Let cuDNN search for its fastest convolutions, unless the caller asked for determinism."""
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark
    deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    cudnn.benchmark = before or not deterministic
    try:
        yield
    finally:
        cudnn.benchmark = before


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
    cpu = torch.cpu.get_capabilities()
    # A virtual machine may give generations of a processor one name. Their caches tell them apart.
    caches = "/".join(str(cpu.get(f"{level}_cache_size", 0) // 1024) for level in ("l1d", "l2"))
    model = f"{cpu['cpu_name']} ({vectors}, {caches} KB of cache)"
    return f"{model}, {threads} thread{'s' * (threads > 1)}"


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
    findings = [Finding("training on cpu", True, threads)]
    for index in range(max(1, torch.cuda.device_count())):
        obstacle = cuda_obstacle(torch.device("cuda", index))
        name = f"training on cuda:{index}" if index else "training on cuda"
        findings.append(Finding(name, not obstacle, obstacle or torch.cuda.get_device_name(index)))
    return findings
