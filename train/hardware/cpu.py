"""Making better use of a CPU than the defaults of glibc and torch do."""

import ctypes
import os
import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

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


class OneDnnLinear(TorchFunctionMode):
    """Without gradients, linear layers run in oneDNN. MKL is half as fast on AMD's processors."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and len(args) == 3 and _suits_onednn(args[0]):
            return torch.ops.mkldnn._linear_pointwise(*args, "none", [], "")
        return func(*args, **kwargs or {})


def _suits_onednn(inputs: Tensor) -> bool:
    x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    plain = inputs.is_cpu and inputs.dtype == torch.float32 and not torch.is_grad_enabled()
    return plain and x86 and torch.backends.mkldnn.is_available()
