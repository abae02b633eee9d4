"""Making better use of a CPU than the defaults of glibc and torch do."""

import ctypes
import os
import platform
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from modekit.core.loading import cores

_MALLOC_OPTIONS = {"MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_THRESHOLD_": -3}
_THRESHOLD = 2**30


def keep_freed_memory() -> None:
    """Let each step reuse the memory of the last, which glibc would return to the system.

    It holds for the rest of the process, so only the commands call it. The user's own variables
    win.
    """
    if platform.libc_ver()[0] == "glibc" and not _MALLOC_OPTIONS.keys() & os.environ.keys():
        for option in _MALLOC_OPTIONS.values():
            ctypes.CDLL(None).mallopt(option, _THRESHOLD)


def keep_to_quota() -> None:
    """torch and BLAS start a thread for each of a node's cores, whatever a container may use.

    The user's own OMP_NUM_THREADS wins.
    """
    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > (most := cores()):
        torch.set_num_threads(most)
        ThreadpoolController().limit(limits=most, user_api="blas")


class OneDnnLinear(TorchFunctionMode):
    """Without gradients, linear layers run in oneDNN. MKL is half as fast on AMD's processors."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and len(args) == 3 and _suits_onednn(args[0]):
            return _onednn_linear(*args)
        return func(*args, **kwargs or {})


def _suits_onednn(inputs: Tensor) -> bool:
    x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    plain = inputs.is_cpu and inputs.dtype == torch.float32 and not torch.is_grad_enabled()
    return plain and x86 and not torch.is_autocast_enabled("cpu") and _onednn_works()


def _onednn_linear(*tensors: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(*tensors, "none", [], "")


@cache
def _onednn_works() -> bool:
    """The operator is private to torch, so a release may drop it or change it."""
    inputs, weight, bias = torch.ones(1, 2), torch.arange(4.0).view(2, 2), torch.ones(2)
    try:
        return _onednn_linear(inputs, weight, bias).equal(inputs @ weight.T + bias)
    except (AttributeError, RuntimeError, TypeError):
        return False
