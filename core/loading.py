"""Decoding many images: in order, on several threads, and never far ahead of the reader."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from hashlib import blake2b, sha256
from itertools import islice
from typing import TypeVar

import numpy as np
from joblib import cpu_count
from numpy.typing import NDArray

from modekit.core.images import PADDING, Frame, ImageError, Pixels, load_image

T = TypeVar("T")
R = TypeVar("R")
Keys = NDArray[np.void]  # of KEY

KEY = np.dtype([("path", object), ("id", np.uint64), ("digest", np.uint64)])

_LEAST_CONTRAST = 20  # of 255. Twelve bits in a file of sixteen reach 16


@dataclass(frozen=True)
class Failure:
    """An image that could not be read, and the cause."""

    path: str
    message: str


@dataclass(frozen=True)
class Decoded:
    """A batch of files. `images` has a row for each path that is not among the `failures`."""

    paths: list[str]
    images: Pixels
    failures: dict[int, Failure]

    @property
    def readable(self) -> list[bool]:
        return [position not in self.failures for position in range(len(self.paths))]


def cores() -> int:
    """The cores that this process may use, by its affinity and by its container's quota."""
    return cpu_count()


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def map_ahead(function: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    """Like `map`, on threads. Unlike `Executor.map`, it reads only a few items ahead."""
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def decode(paths: list[str], frame: Frame) -> Decoded:
    images = np.empty((len(paths), *frame.size, 3), np.uint8)
    failures: dict[int, Failure] = {}
    for position, path in enumerate(paths):
        try:
            images[position - len(failures)] = load_image(path, frame)
        except ImageError as error:
            failures[position] = Failure(path, error.cause)
    return Decoded(paths, images[: len(paths) - len(failures)], failures)


def decode_batches(paths: Iterable[str], frame: Frame, size: int = 32) -> Iterator[Decoded]:
    return map_ahead(lambda batch: decode(batch, frame), batched(paths, size), min(cores(), 16))


def is_blank(image: Pixels) -> bool:
    """Whether an image is nearly one colour, apart from any padding."""
    middle = image[len(image) // 2, :, 0]
    if np.ptp(middle[middle != PADDING[0]].tolist() or [0]) >= _LEAST_CONTRAST:  # most end here
        return False
    picture = (image != PADDING).any(axis=2)
    pixels = image[picture.any(axis=1)][:, picture.any(axis=0)].reshape(-1, 3)
    return not len(pixels) or bool(np.ptp(pixels, axis=0).max() < _LEAST_CONTRAST)


def digest(image: Pixels) -> int:
    """Sixty-four bits that copies of a picture share, whatever their names and metadata."""
    return int.from_bytes(blake2b(image.tobytes(), digest_size=8).digest())


def file_id(path: str) -> int:
    """Sixty-four bits of a file's SHA-256, which no name, place or size of a model changes.

    They are 0 if it cannot be read.
    """
    with suppress(OSError, ValueError):
        if os.path.isfile(path):  # noqa: PTH113 (speed)
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                hashed = sha256()
                while part := file.read(2**16):  # `file_digest` is slow for small files
                    hashed.update(part)
            return int.from_bytes(hashed.digest()[:8])
    return 0


def identified(paths: Iterable[str], frame: Frame) -> Iterator[tuple[Decoded, Keys]]:
    """As `decode_batches`, with each file's id and digest. A broken one has zeros."""

    def read(some: list[str]) -> tuple[Decoded, Keys]:
        batch, keys = decode(some, frame), np.zeros(len(some), KEY)
        keys["path"], readable = some, batch.readable
        keys["id"][readable] = [file_id(path) for path in keys["path"][readable]]
        keys["digest"][readable] = [digest(image) for image in batch.images]
        return batch, keys

    return map_ahead(read, batched(paths, 32), min(cores(), 16))


def keys_of(paths: Iterable[str], frame: Frame) -> Keys:
    return np.concatenate([np.zeros(0, KEY), *(keys for _, keys in identified(paths, frame))])


def to_hex(numbers: NDArray[np.uint64]) -> list[str]:
    return [f"{number:016x}" for number in numbers.tolist()]


def from_hex(texts: Iterable[str]) -> NDArray[np.uint64]:
    return np.array([int(text, 16) for text in texts], np.uint64)
