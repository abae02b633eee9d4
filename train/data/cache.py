"""Images decoded once, into a file of raw pixels that is mapped into memory."""

import hashlib
import json
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import PIL
from filelock import FileLock
from numpy.typing import NDArray

from modekit.core.console import Bar
from modekit.core.errors import InputError
from modekit.core.files import cache_home, remove_partials, replacing, write_json
from modekit.core.images import Frame, Pixels
from modekit.core.loading import decode_batches, digest

_VERSION = 1  # raise it when the decoder gives other pixels


@dataclass(frozen=True)
class Shard:
    """One row for each file. A broken file has a digest of 0, and its cause in `failures`."""

    pixels: Pixels
    digests: NDArray[np.uint64]
    failures: dict[int, str]


def cache_folder(setting: str) -> Path | None:
    if setting == "auto":
        setting = str(cache_home())
    return None if setting.lower() in ("off", "false", "none") else Path(setting).expanduser()


def load_shard(name: str, paths: Sequence[str], frame: Frame, cache: Path | None) -> Shard:
    """The images at `paths`, which make up the domain `name`.

    A domain has one slot for each frame, so that an entry replaces the one that it outdates.
    """
    if cache is None:
        with tempfile.TemporaryFile() as scratch:
            return _map(scratch, frame, *_decode(name, paths, frame, scratch))
    home = os.path.commonpath([Path(paths[0]).absolute(), Path(paths[-1]).absolute()])
    slot = cache / _hash([home, name, frame])
    try:
        slot.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot use the cache {cache}: {error.strerror}. Move it with "
            "--set data.cache=FOLDER, or switch it off with --set data.cache=off."
        ) from error
    pixels = slot / f"{_hash([_VERSION, PIL.__version__, *map(_stamp, paths)])}.pixels"
    index = pixels.with_suffix(".json")
    with FileLock(slot / "lock"):
        with suppress(OSError, ValueError, KeyError, TypeError), pixels.open("rb") as file:
            stored = json.loads(index.read_bytes())
            failures = {int(row): cause for row, cause in stored["failures"].items()}
            # A file may have failed for a passing reason, such as a decoder not yet installed.
            retried = decode_batches((paths[row] for row in failures), frame)
            if not any(len(batch.images) for batch in retried):
                return _map(file, frame, stored["digests"], failures)
        remove_partials(slot)
        for outdated in [*slot.glob("*.json"), *slot.glob("*.pixels")]:
            with suppress(PermissionError):  # Windows keeps a file that another run has mapped
                outdated.unlink()
        with replacing(pixels) as partial, partial.open("wb") as output:
            digests, failures = _decode(name, paths, frame, output)
        write_json(index, {"digests": digests, "failures": failures})
        with pixels.open("rb") as file:
            return _map(file, frame, digests, failures)


def _hash(parts: Sequence[object]) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def _stamp(path: str) -> str:
    try:
        status = Path(path).stat()
    except (OSError, ValueError):  # a table can name what no file system can
        return ""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _decode(
    name: str, paths: Sequence[str], frame: Frame, file: IO[bytes]
) -> tuple[list[int], dict[int, str]]:
    digests: list[int] = []
    failures = {}
    blank = np.zeros((*frame.size, 3), np.uint8)
    with Bar(f"Decoding {name}", len(paths)) as bar:
        for batch in decode_batches(paths, frame):
            images = iter(batch.images)
            for position in range(len(batch.paths)):
                if failure := batch.failures.get(position):
                    failures[len(digests)] = failure.message
                image = blank if failure else next(images)
                digests.append(0 if failure else digest(image))
                file.write(image.tobytes())
            bar.advance(len(batch.paths))
    file.flush()
    return digests, failures


def _map(file: IO[bytes], frame: Frame, digests: list[int], failures: dict[int, str]) -> Shard:
    pixels = np.memmap(file, np.uint8, "r", shape=(len(digests), *frame.size, 3))
    return Shard(pixels, np.array(digests, np.uint64), failures)
