"""What a loaded run and an ONNX file have in common."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from modekit.core.card import Card
from modekit.core.images import Pixels

Probabilities = NDArray[np.float32]


class Model(Protocol):
    @property
    def card(self) -> Card: ...

    def probabilities(self, images: Pixels) -> Probabilities:
        """`[n, classes]` for uint8 RGB images `[n, height, width, 3]` of the card's size."""
        ...
