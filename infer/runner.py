"""Running a session on batches of one steady shape, as a GPU likes them."""

import threading
from typing import Any

import numpy as np

from modekit.core.images import Pixels
from modekit.core.model import Probabilities
from modekit.infer.runtime import ort


class BoundRunner:
    """Keeps its input on the device, and pads every batch to the same size.

    A new shape would make cuDNN search for convolutions again, and TensorRT build a new engine.
    """

    def __init__(self, session: Any, shape: tuple[int, ...], device: str) -> None:
        self._session = session
        self._padded = np.zeros(shape, np.uint8)
        self._input = ort.OrtValue.ortvalue_from_numpy(self._padded.copy(), device, 0)
        self._binding = session.io_binding()
        self._lock = threading.Lock()
        self(self._padded)  # the first run is the slow one

    def __call__(self, images: Pixels) -> Probabilities:
        with self._lock:
            self._padded[: len(images)] = images
            self._input.update_inplace(self._padded)
            self._binding.bind_ortvalue_input("image", self._input)
            self._binding.bind_output("probabilities")
            self._session.run_with_iobinding(self._binding)
            return np.array(self._binding.copy_outputs_to_cpu()[0][: len(images)])
