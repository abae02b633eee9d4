"""Running batches in a few fixed sizes, as a GPU likes them."""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modekit.core.images import Pixels
from modekit.infer.runtime import another_cuda_session, ort

_GROWTH = 8  # from one size to the next. On CUDA each size takes a copy of the weights


class BoundRunner:
    """Pads a batch to the next size that has a session, and keeps the inputs on the device."""

    def __init__(self, sessions: Mapping[int, Any], shape: tuple[int, ...], device: str) -> None:
        self._sessions, self._lock = dict(sorted(sessions.items())), threading.Lock()
        self._bindings = {size: session.io_binding() for size, session in sessions.items()}
        self._padded = np.zeros((max(sessions), *shape), np.uint8)
        self._inputs = {
            size: ort.OrtValue.ortvalue_from_numpy(self._padded[:size].copy(), device, 0)
            for size in sessions
        }
        for size in sessions:
            self(self._padded[:size])

    def __call__(self, images: Pixels) -> list[NDArray[np.float32]]:
        """Each of the graph's outputs."""
        size = next(size for size in self._sessions if size >= len(images))
        session, binding = self._sessions[size], self._bindings[size]
        with self._lock:
            self._padded[: len(images)] = images
            self._inputs[size].update_inplace(self._padded[:size])
            binding.bind_ortvalue_input("image", self._inputs[size])
            for output in session.get_outputs():
                binding.bind_output(output.name)
            session.run_with_iobinding(binding)
            return [np.array(found[: len(images)]) for found in binding.copy_outputs_to_cpu()]


def gpu_runner(session: Any, path: Path, device: str, batch_size: int, threads: int) -> BoundRunner:
    """`session` is the one from `open_session`, which has run a batch of one.

    A CUDA session keeps cuDNN's plan for its last shape only, so each size gets a session of its
    own. TensorRT has one engine for them all.
    """
    sessions, size = {1: session}, 1
    while size < batch_size:
        size = min(size * _GROWTH, batch_size)
        sessions[size] = another_cuda_session(path, threads) if device == "cuda" else session
    return BoundRunner(sessions, tuple(session.get_inputs()[0].shape[1:]), "cuda")
