"""An image's signature: its amplitude spectrum, averaged over rings of frequency."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from modekit.core.images import Pixels

RINGS = 16


def signatures(images: Pixels) -> NDArray[np.float32]:
    """One row for each of `[n, height, width, 3]` images: up to 16 rings for each colour.

    Each ring's average is scaled by the root of its number of bins. That is an orthogonal
    projection of the spectrum, so a distance between signatures never exceeds the distance
    between the full Fourier styles.
    """
    projection = _projection(*images.shape[1:3])
    rows = np.empty((len(images), 3, projection.shape[1]), np.float32)
    for row, image in zip(rows, images, strict=True):
        planes = np.ascontiguousarray(image.transpose(2, 0, 1)) / np.float32(255)
        row[:] = np.abs(np.fft.rfft2(planes, norm="ortho")).reshape(3, -1) @ projection
    return rows.reshape(len(images), 3 * projection.shape[1])


def bin_multiplicity(width: int) -> NDArray[np.float32]:
    """How many columns of the whole spectrum each column of the half spectrum stands for."""
    columns = np.arange(width // 2 + 1)
    return np.where((columns == 0) | (2 * columns == width), 1, 2).astype(np.float32)


@lru_cache(maxsize=4)
def _projection(height: int, width: int) -> NDArray[np.float32]:
    radius = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    # Rings widen with frequency, as images hold most of their energy near zero.
    edges = np.geomspace(0.75 / max(height, width), 0.5, RINGS - 1)
    ring = np.digitize(radius, edges).ravel()
    counts = np.broadcast_to(bin_multiplicity(width), radius.shape).ravel()
    members = (ring[:, None] == np.unique(ring)) * counts[:, None]
    return np.asarray(members / np.sqrt(members.sum(axis=0)), np.float32)
