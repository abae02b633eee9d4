"""Near copies, such as a burst, a video's frames or a recompressed file, found in n log n.

In a small class all pairs are compared. A large one is sorted by a locality-sensitive hash, several
times, and each image meets its neighbours in that order. A k-d tree would take quadratic time on
a fixed camera's frames.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from modekit.core.images import Frame, Pixels
from modekit.core.scores import Integers

Thumbnails = NDArray[np.uint8]  # a row for each image: its mean colour, then its grey levels

COARSE, FINE = 8, 16
_MOST_ERROR = 0.12  # the root mean square difference, as a share of the contrast
_MOST_TINT, _LEAST_CONTRAST = 16, 4  # in levels of 255
_SLACK = 1.6
_ALL_PAIRS, _SORTS, _BITS, _NEIGHBOURS, _ROWS_AT_ONCE = 2048, 8, 40, 2, 256


def fine_frame(frame: Frame) -> Frame:
    """In which near copies are judged, whatever a model's size and fit."""
    return Frame((2 * FINE, 2 * FINE), pixel_range=frame.pixel_range)


def thumbnails(images: Pixels, side: int) -> Thumbnails:
    down, across = (_averaging(length, side) for length in images.shape[1:3])
    strips = np.zeros((len(images), side, images.shape[2], 3), np.float32)
    for strip, image in zip(strips, images, strict=True):
        strip.reshape(side, -1)[:] = down @ image.reshape(len(image), -1).astype(np.float32)
    pixels = (across @ strips).reshape(len(images), side * side, 3)
    grey = (pixels[..., 0] + pixels[..., 1] + pixels[..., 2]) / 3
    return np.hstack([np.einsum("npc->nc", pixels) / side**2, grey]).round().astype(np.uint8)


@lru_cache(maxsize=8)
def _averaging(length: int, side: int) -> NDArray[np.float32]:
    """`[side, length]`: each pixel's weight in each of the equal parts of a line."""
    below = (np.linspace(0, length, side + 1)[:, None] - np.arange(length)).clip(0, 1)
    return np.asarray(np.diff(below, axis=0) * side / length, np.float32)


def find_scenes(
    coarse: Thumbnails,
    labels: Integers,
    ids: NDArray[np.uint64],
    fine: Callable[[Integers], Thumbnails],
) -> Integers:
    """A number for each image, shared by those of a class that a chain of near copies links.

    The `coarse` thumbnails, from pixels of any size, only pick the rows to look at closely.
    `fine` gives those rows' thumbnails in the `fine_frame`.
    """
    rows = np.unique(_near_pairs(coarse, labels, ids, _SLACK))
    pairs = _near_pairs(fine(rows), labels[rows], ids[rows], 1) if len(rows) else rows
    return components(len(coarse), rows[pairs].reshape(2, -1))


def components(count: int, pairs: Integers) -> Integers:
    """A number for each of `count` rows, shared by all that the `[2, n]` pairs link."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), shape=(count, count))
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)


def _near_pairs(
    small: Thumbnails, labels: Integers, ids: NDArray[np.uint64], slack: float
) -> Integers:
    """`[2, n]` rows, which link whatever all the near pairs do."""
    order, found = np.lexsort((ids, labels)), [np.zeros((2, 0), np.int64)]
    for rows in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        if len(rows) > 1:
            own = _Class(small[rows], slack)
            pairs = np.hstack([*(own.all_pairs() if len(rows) <= _ALL_PAIRS else own.by_hashes())])
            if pairs.shape[1] > len(rows):
                scenes = components(len(rows), pairs)
                firsts = np.unique(scenes, return_index=True)[1][scenes]
                pairs = np.stack([firsts, np.arange(len(rows))])
            found.append(rows[pairs[:, pairs[0] != pairs[1]]])
    return np.hstack(found)


class _Class:
    """The thumbnails of one class. Their products are whole numbers, exact in any order."""

    def __init__(self, small: Thumbnails, slack: float) -> None:
        self._colours, self._tint = small[:, :3].astype(np.int16), slack * _MOST_TINT
        self._grey = small[:, 3:] - np.float32(128)
        self._means, self._size = self._grey.mean(axis=1), self._grey.shape[1]
        self._spreads = np.einsum("ij,ij->i", self._grey, self._grey) / self._size - self._means**2
        sharp = self._spreads >= (_LEAST_CONTRAST / slack) ** 2
        self._most = np.where(sharp, (slack * _MOST_ERROR) ** 2 * self._spreads, np.float32(-1))

    def all_pairs(self) -> Iterator[Integers]:
        rows = np.arange(len(self._grey))
        for start in rows[::_ROWS_AT_ONCE]:
            some = rows[start : start + _ROWS_AT_ONCE]
            yield self._near(some[:, None], rows[start:], self._grey[some] @ self._grey[start:].T)

    def by_hashes(self) -> Iterator[Integers]:
        random = np.random.default_rng(0)
        for _ in range(_SORTS):
            planes = random.standard_normal((self._size, _BITS), np.float32)
            bits = self._grey @ (planes - planes.mean(axis=0)) > 0
            order = np.lexsort(np.packbits(bits, axis=1).T)
            grey = self._grey[order]
            for step in range(1, _NEIGHBOURS + 1):
                products = np.einsum("ij,ij->i", grey[:-step], grey[step:])
                yield self._near(order[:-step], order[step:], products)

    def _near(self, a: Integers, b: Integers, products: NDArray[np.float32]) -> Integers:
        shared = products / self._size - self._means[a] * self._means[b]
        errors = self._spreads[a] + self._spreads[b] - 2 * shared
        close = errors <= np.minimum(self._most[a], self._most[b])
        a, b = (np.broadcast_to(rows, close.shape)[close] for rows in (a, b))
        alike = np.abs(self._colours[a] - self._colours[b]).max(axis=1) <= self._tint
        return np.stack([a[alike], b[alike]])
