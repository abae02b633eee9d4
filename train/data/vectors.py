"""A network's output for each image, computed once and kept on disk.

An entry belongs to an image's pixels, so it outlives any change of the image's name, class or
folder. A batch is committed as soon as it is computed, so a kill loses that batch alone.
"""

import shutil
import sqlite3
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import TypeVar

import numpy as np
from filelock import BaseFileLock, FileLock
from numpy.typing import NDArray

from modekit.core.console import Bar, log
from modekit.core.errors import InputError, ModekitError
from modekit.core.images import Pixels
from modekit.core.loading import digest, map_ahead
from modekit.core.scores import Integers

T = TypeVar("T")
Vectors = NDArray[np.float32]
Digests = NDArray[np.uint64]

_BATCH = 32
_TEST_IMAGE = 0  # the digest under which it is kept, which no readable image has
_TOLERANCE = 0.01  # of a vector's length: wide enough for a GPU's TF32
_SCHEMA = """
PRAGMA page_size = 32768;
CREATE TABLE IF NOT EXISTS vectors (digest INTEGER PRIMARY KEY, checksum INTEGER, vector BLOB);
"""


class VectorCache:
    """`compute`, from images of `size` to vectors, with its results kept in `file`.

    The file's name must stand for all that decides a result. As a check on that, the file keeps
    the vector of a test image, and starts afresh once `compute` gives another. Without a file,
    the results last as long as this object.
    """

    def __init__(
        self,
        name: str,
        compute: Callable[[Pixels], Vectors],
        size: tuple[int, int],
        file: Path | None,
    ) -> None:
        if file is None:
            file = Path(tempfile.mkdtemp(), "vectors.sqlite")
            weakref.finalize(self, shutil.rmtree, file.parent)
        self.name, self._compute, self._file = name, compute, file
        rows, columns = np.indices(size)
        stripes = np.stack([3 * rows, 5 * columns, rows * columns // 7], axis=-1)
        self._test_vector = compute(stripes[None].astype(np.uint8))
        self.width = self._test_vector.shape[1]
        self._repairing(self._check)

    def __call__(self, images: Pixels) -> Vectors:
        digests = np.array([digest(image) for image in images], np.uint64)
        return self.lookup(digests, images.__getitem__, show=False)

    def missing(self, digests: Digests) -> int:
        """How many of these images are still to be computed."""
        return len(self._repairing(lambda: self._read(digests, np.arange(len(digests)))))

    def lookup(
        self, digests: Digests, pixels: Callable[[Integers], Pixels], show: bool = True
    ) -> Vectors:
        """A vector for each digest. `pixels` is asked for the positions that have none yet."""
        return self._repairing(lambda: self._lookup(digests, pixels, show))

    def _repairing(self, job: Callable[[], T]) -> T:
        try:
            return job()
        except _Unusable as cause:
            log.warning("The cache %s %s, so it is made anew", self._file, cause)
        with self._locked():
            for leftover in (self._file, Path(f"{self._file}-journal")):
                leftover.unlink(missing_ok=True)
        self._check()
        return job()

    def _lookup(
        self, digests: Digests, pixels: Callable[[Integers], Pixels], show: bool
    ) -> Vectors:
        vectors = np.empty((len(digests), self.width), np.float32)
        absent = self._read(digests, np.arange(len(digests)), vectors)
        if not len(absent):
            return vectors
        with self._locked():  # whoever held the lock may have computed these
            absent = self._read(digests, absent, vectors)
            batches = [absent[start : start + _BATCH] for start in range(0, len(absent), _BATCH)]
            with Bar(f"Encoding with {self.name}", len(absent)) if show else nullcontext() as bar:
                for batch, images in zip(batches, map_ahead(pixels, batches, 1), strict=True):
                    vectors[batch] = self._compute(images)
                    self._write(digests[batch], vectors[batch])
                    if bar:
                        bar.advance(len(batch))
        return vectors

    def _check(self) -> None:
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(self._advice(error.strerror)) from error
        with self._opened() as database:
            stored = self._get(database, _TEST_IMAGE)
        fresh = self._test_vector[0]
        if stored is None:
            self._write(np.array([_TEST_IMAGE], np.uint64), self._test_vector, afresh=True)
        elif not np.linalg.norm(stored - fresh) <= _TOLERANCE * np.linalg.norm(fresh):
            raise _Unusable(f"is stale: {self.name} now gives other results")

    def _read(self, digests: Digests, positions: Integers, into: Vectors | None = None) -> Integers:
        """Fill in those that are stored, and return the positions of the others."""
        keys, found = digests.view(np.int64), np.zeros(len(positions), bool)
        with self._opened() as database:
            for number, position in enumerate(positions):
                if (vector := self._get(database, int(keys[position]))) is not None:
                    found[number] = True
                    if into is not None:
                        into[position] = vector
        return positions[~found]

    def _get(self, database: sqlite3.Connection, key: int) -> Vectors | None:
        query = "SELECT checksum, vector FROM vectors WHERE digest = ?"
        checksum, blob = database.execute(query, (key,)).fetchone() or (None, b"")
        whole = isinstance(blob, bytes) and len(blob) == 4 * self.width
        return np.frombuffer(blob, "<f4") if whole and checksum == _checksum(key, blob) else None

    def _write(self, digests: Digests, vectors: Vectors, afresh: bool = False) -> None:
        if not np.isfinite(vectors).all():
            raise InputError(f"{self.name} gives NaN or infinite values. Its weights are unusable.")
        blobs = (vector.astype("<f4").tobytes() for vector in vectors)
        entries = zip(digests.view(np.int64).tolist(), blobs, strict=True)
        with self._opened() as database, database:
            if afresh:
                database.execute("DELETE FROM vectors")
            database.executemany(
                "INSERT OR REPLACE INTO vectors VALUES (?, ?, ?)",
                ((key, _checksum(key, blob), blob) for key, blob in entries),
            )

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._file, timeout=600)) as database:
                database.executescript(_SCHEMA)
                yield database
        except sqlite3.OperationalError as error:
            raise ModekitError(self._advice(error)) from error
        except sqlite3.DatabaseError as error:
            raise _Unusable(f"is damaged ({error})") from error

    def _locked(self) -> BaseFileLock:
        return FileLock(f"{self._file}.lock")

    def _advice(self, cause: object) -> str:
        return (
            f"Cannot write the cache {self._file}: {cause}. What it holds is kept. Make room, move "
            "it with --set data.cache=FOLDER, or switch it off with --set data.cache=off."
        )


class _Unusable(ModekitError):
    pass


def _checksum(key: int, blob: bytes) -> int:
    return zlib.crc32(blob, key & 0xFFFFFFFF)
