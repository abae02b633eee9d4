"""Choosing the device and the precision."""

import os
import re
import shutil
import sys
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
from modekit.train.hardware.cpu import keep_to_quota
from modekit.train.hardware.seeds import forked_rng

_DEVICES = "auto, cpu, cuda, mps"


def choose_device(name: str) -> torch.device:
    """`auto` takes a GPU that works, and says why it passes over one that does not."""
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        raise InputError(f"A run cannot use the device '{name}'. Choose from: {_DEVICES}.")
    keep_to_quota()
    device = torch.device(_present() if name == "auto" else name)
    if device.type == "cpu":
        return device
    if str(device) == "cuda" and "LOCAL_RANK" in os.environ:  # torchrun: a GPU for each process
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    if (obstacle := mps_obstacle() if device.type == "mps" else cuda_obstacle(device)) is None:
        return device
    if name != "auto" or distributed.launched():  # the processes must not differ in their device
        raise InputError(f"Cannot run on {device}. {obstacle} Or use --device cpu.")
    log.warning("Running on the CPU, as the GPU cannot be used. %s", obstacle)
    return torch.device("cpu")


def _present() -> str:
    """The kind of GPU that this machine has, whether or not it works."""
    if torch.cuda.device_count():
        return "cuda"
    if distributed.launched():
        return "cpu"
    if torch.backends.mps.is_available():
        return "mps"
    # On Windows, PyPI's torch has no CUDA, and so counts no GPU.
    return "cuda" if not _built_for_cuda() and shutil.which("nvidia-smi") else "cpu"


def _built_for_cuda() -> bool:
    return bool(torch.version.cuda or torch.version.hip)


def mps_obstacle() -> str | None:
    """Why torch cannot use a Mac's GPU, if it cannot."""
    if not torch.backends.mps.is_available():
        return "This torch finds no Apple GPU. That takes Apple silicon, and macOS 14 or later."
    if distributed.launched():
        return "torchrun's processes cannot share an Apple GPU."
    try:
        _try_rare_operations(torch.device("mps"))
    except (RuntimeError, TypeError) as error:
        cause = str(error).split(". ")[0].rstrip(".")
        return f"{cause}. Set PYTORCH_ENABLE_MPS_FALLBACK=1 before torch is imported."
    return None


def _try_rare_operations(device: torch.device) -> None:
    """What augmenting and restyling use, and Metal may lack, forwards and backwards."""
    with forked_rng(), torch.inference_mode(False), torch.enable_grad():
        image = torch.ones(1, 1, 4, 4, device=device, requires_grad=True)
        mix = torch.distributions.Dirichlet(torch.ones(4, device=device)).sample()
        grid = torch.zeros(1, 4, 4, 2, device=device)
        warped = torch.nn.functional.grid_sample(image * mix, grid, align_corners=False)
        torch.conv2d(torch.fft.irfft2(torch.fft.rfft2(warped)), image).sum().backward()


def cuda_obstacle(device: torch.device) -> str | None:
    """Why torch cannot use a GPU, if it cannot. A card that it counts may still have no kernels."""
    if not _built_for_cuda():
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
    if device.type == "mps":  # it has no pinned copy, and the array may be gone before it is read
        return tensor.to(device)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def hardware_name(device: torch.device) -> str:
    """A table compares the times of two runs only if this is the same for both."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return f"the GPU of {torch.cpu.get_capabilities()['cpu_name']}"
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
    return device.type != "mps" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@contextmanager
def memory_advice() -> Iterator[None]:
    """Turn running out of memory into a message with the options that help."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if exhausted or re.search("can't allocate memory|bad_alloc|out of memory", str(error)):
            raise ModekitError(
                "Out of memory. Lower --batch-size or --size, or take a smaller --backbone. "
                "With MODE, --set share=0.5 halves the images in an update."
            ) from error
        raise


def torch_findings() -> list[Finding]:
    """What training can use on this machine."""
    keep_to_quota()
    cpu = "bf16" if uses_bfloat16("auto", torch.device("cpu")) else "fp32"
    threads = f"torch {torch.__version__}, {torch.get_num_threads()} threads, in {cpu}"
    findings = [Finding("training on cpu", True, threads)]
    if sys.platform == "darwin":
        obstacle = mps_obstacle()
        broken = obstacle is not None and torch.backends.mps.is_available()
        return [*findings, Finding("training on mps", not obstacle, obstacle or "Metal", broken)]
    for index in range(max(1, count := torch.cuda.device_count())):
        obstacle = cuda_obstacle(torch.device("cuda", index))
        name = f"training on cuda:{index}" if index else "training on cuda"
        detail = obstacle or torch.cuda.get_device_name(index)
        findings.append(Finding(name, not obstacle, detail, broken=bool(obstacle and count)))
    return findings
