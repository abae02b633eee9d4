"""Running a session on batches of a few steady shapes, as a GPU likes them."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modekit.core.images import Pixels
from modekit.infer.runtime import ort


class BoundRunner:
    """Keeps its input on the device, and pads a batch to the next power of two.

    Each new shape makes cuDNN search for convolutions again, so all are run once at the start.
    The largest goes first, so that one TensorRT engine covers the others.
    """

    def __init__(self, session: Any, shape: tuple[int, ...], device: str) -> None:
        most = shape[0]
        self._session, self._binding = session, session.io_binding()
        self._lock = threading.Lock()
        self._padded = np.zeros(shape, np.uint8)
        self._inputs = {
            size: ort.OrtValue.ortvalue_from_numpy(self._padded[:size].copy(), device, 0)
            for size in sorted({most, *(2**power for power in range(most.bit_length()))})
        }
        for size in reversed(self._inputs):
            self(self._padded[:size])

    def __call__(self, images: Pixels) -> list[NDArray[np.float32]]:
        """Each of the graph's outputs."""
        size = next(size for size in self._inputs if size >= len(images))
        with self._lock:
            self._padded[: len(images)] = images
            self._inputs[size].update_inplace(self._padded[:size])
            self._binding.bind_ortvalue_input("image", self._inputs[size])
            for output in self._session.get_outputs():
                self._binding.bind_output(output.name)
            self._session.run_with_iobinding(self._binding)
            return [np.array(found[: len(images)]) for found in self._binding.copy_outputs_to_cpu()]
