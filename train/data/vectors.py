"""A network's output for each image, computed once and kept on disk.

An entry belongs to an image's pixels, so it outlives any change of the image's name, class or
folder. A batch is committed as soon as it is computed, so a kill loses that batch alone.
"""

import shutil
import sqlite3
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import diskcache
import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from modekit.core.console import Bar, log
from modekit.core.errors import InputError
from modekit.core.images import Pixels
from modekit.core.loading import batched, digest, map_ahead
from modekit.core.scores import Integers

T = TypeVar("T")
Vectors = NDArray[np.float32]
Digests = NDArray[np.uint64]

_BATCH = 32
_TEST_IMAGE = np.uint64(0)  # the digest under which it is kept, which no readable image has
_TOLERANCE = 0.01  # of a vector's length: wide enough for a GPU's TF32
# A write-ahead log does not work on a network's file system.
_SETTINGS = {
    "eviction_policy": "none",
    "disk_min_file_size": 2**30,
    "sqlite_journal_mode": "delete",
}


class _BytesOnly(diskcache.Disk):  # type: ignore[misc]
    """Whatever the cache holds, nothing is unpickled."""

    def fetch(self, mode: int, filename: str, value: object, read: bool) -> object:
        return value


class VectorCache:
    """`compute`, from images of `size` to vectors, with its results kept in `folder`.

    The folder's name must stand for all that decides a result. As a check on that, it keeps
    the vector of a test image, and starts afresh once `compute` gives another. Without a folder,
    the results last as long as this object.
    """

    def __init__(
        self,
        name: str,
        compute: Callable[[Pixels], Vectors],
        size: tuple[int, int],
        folder: Path | None,
    ) -> None:
        if folder is None:
            weakref.finalize(self, shutil.rmtree, scratch := tempfile.mkdtemp(), True)
            folder = Path(scratch, "vectors")
        self.name, self._compute, self._folder = name, compute, folder
        rows, columns = np.indices(size)
        stripes = np.stack([3 * rows, 5 * columns, rows * columns // 7], axis=-1)
        self._test_vector = compute(stripes[None].astype(np.uint8))[0]
        self.width = len(self._test_vector)
        self.missing(np.zeros(0, np.uint64))

    def __call__(self, images: Pixels) -> Vectors:
        digests = np.array([digest(image) for image in images], np.uint64)
        return self.lookup(digests, images.__getitem__, show=False)

    def missing(self, digests: Digests) -> int:
        """How many of these images are still to be computed."""
        return self._with_cache(lambda cache: sum(self._get(cache, d) is None for d in digests))

    def lookup(
        self, digests: Digests, pixels: Callable[[Integers], Pixels], show: bool = True
    ) -> Vectors:
        """A vector for each digest. `pixels` is asked for the positions that have none yet."""
        vectors = np.empty((len(digests), self.width), np.float32)

        def absent(cache: diskcache.Cache, positions: Iterable[int]) -> Iterator[int]:
            for position in positions:
                if (vector := self._get(cache, digests[position])) is None:
                    yield position
                else:
                    vectors[position] = vector

        def fill(cache: diskcache.Cache) -> Vectors:
            if not (todo := list(absent(cache, range(len(digests))))):
                return vectors
            with FileLock(f"{self._folder}.lock"):  # whoever held it may have computed these
                batches = list(map(np.array, batched(absent(cache, todo), _BATCH)))
                with Bar(f"Encoding with {self.name}", sum(map(len, batches)), visible=show) as bar:
                    for batch, images in zip(batches, map_ahead(pixels, batches, 1), strict=True):
                        vectors[batch] = self._compute(images)
                        self._put(cache, digests[batch], vectors[batch])
                        bar.advance(len(batch))
            return vectors

        return self._with_cache(fill)

    def _with_cache(self, job: Callable[[diskcache.Cache], T], repair: bool = True) -> T:
        try:
            with diskcache.Cache(self._folder, 600, _BytesOnly, **_SETTINGS) as cache:
                stored, fresh = self._get(cache, _TEST_IMAGE), self._test_vector
                if stored is None:
                    self._put(cache, [_TEST_IMAGE], fresh[None])
                elif not np.linalg.norm(stored - fresh) <= _TOLERANCE * np.linalg.norm(fresh):
                    raise sqlite3.DataError(f"it is stale: {self.name} now gives other results")
                return job(cache)
        except (OSError, sqlite3.DatabaseError) as error:
            if not repair or isinstance(error, OSError | sqlite3.OperationalError):
                raise InputError(
                    f"Cannot write the cache {self._folder}: {error}. What it holds is kept. Make "
                    "room, move it with --set data.cache=FOLDER, or switch it off with "
                    "--set data.cache=off."
                ) from error
            log.warning("The cache %s is rebuilt (%s)", self._folder, error)
        shutil.rmtree(self._folder, ignore_errors=True)
        return self._with_cache(job, repair=False)

    def _get(self, cache: diskcache.Cache, digest: np.uint64) -> Vectors | None:
        key = digest.tobytes()
        entry = cache.get(key, retry=True)
        whole = isinstance(entry, bytes) and entry[:4] == _checksum(key, entry[4:])
        return np.frombuffer(entry[4:], "<f4") if whole else None

    def _put(self, cache: diskcache.Cache, digests: Iterable[np.uint64], vectors: Vectors) -> None:
        if not np.isfinite(vectors).all():
            raise InputError(f"{self.name} gives NaN or infinite values. Its weights are unusable.")
        with cache.transact(retry=True):
            for each, vector in zip(digests, vectors, strict=True):
                key, content = each.tobytes(), vector.astype("<f4").tobytes()
                cache.set(key, _checksum(key, content) + content)


def _checksum(key: bytes, content: bytes) -> bytes:
    return zlib.crc32(key + content).to_bytes(4)
