"""Images decoded once, into a file of raw pixels that is mapped into memory."""

import hashlib
import json
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import IO

import numpy as np
import PIL
from filelock import FileLock
from numpy.typing import NDArray
from pydantic import BaseModel

from modekit.core.console import Bar
from modekit.core.errors import InputError
from modekit.core.files import cache_home, file_stamp, remove_partials, replacing, write_json
from modekit.core.images import Frame, Pixels
from modekit.core.loading import decode_batches, digest, is_blank
from modekit.core.scores import Integers

_VERSION = 1  # raise it when the decoder gives other pixels


@dataclass(frozen=True)
class DecodedOnDemand:
    """Stands in for a shard's pixels where each is read about once, and takes no room on disk."""

    paths: Sequence[str]
    frame: Frame
    digests: NDArray[np.uint64]

    def __getitem__(self, rows: Integers) -> Pixels:
        batches = decode_batches((self.paths[row] for row in rows), self.frame, 8)
        images = np.concatenate([batch.images for batch in batches])
        for row, found in zip_longest(rows, map(digest, images)):
            if found != int(self.digests[row]):
                raise InputError(
                    f"{self.paths[row]} has changed since this run began. Start again."
                )
        return images


@dataclass(frozen=True)
class Shard:
    """One row for each file. A broken file has a digest of 0, and its cause in `failures`.

    `blank` are the rows that are nearly one colour.
    """

    pixels: Pixels | DecodedOnDemand
    digests: NDArray[np.uint64]
    failures: dict[int, str]
    blank: list[int]


class _Findings(BaseModel):
    """What is stored beside the pixels."""

    digests: list[int]
    failures: dict[int, str]
    blank: list[int]


def cache_folder(setting: str) -> Path | None:
    if setting == "auto":
        setting = str(cache_home())
    return None if setting.lower() in ("off", "false", "none") else Path(setting).expanduser()


def load_shard(
    name: str, paths: Sequence[str], frame: Frame, cache: Path | None, keep_pixels: bool = True
) -> Shard:
    """The images at `paths`, which make up the domain `name`.

    A domain has one slot for each frame, so that an entry replaces the one that it outdates.
    Without `keep_pixels` it holds only their digests.
    """

    def shard(file: IO[bytes], found: _Findings) -> Shard:
        digests, shape = np.array(found.digests, np.uint64), (len(paths), *frame.size, 3)
        if not keep_pixels:
            return Shard(
                DecodedOnDemand(paths, frame, digests), digests, found.failures, found.blank
            )
        return Shard(
            np.memmap(file, np.uint8, "r", shape=shape), digests, found.failures, found.blank
        )

    if cache is None:
        with tempfile.TemporaryFile() as scratch:
            return shard(scratch, _decode(name, paths, frame, scratch if keep_pixels else None))
    home = os.path.commonpath([Path(paths[0]).absolute(), Path(paths[-1]).absolute()])
    slot = cache / _hash([home, name, frame, keep_pixels])
    try:
        slot.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot use the cache {cache}: {error.strerror}. Move it with "
            "--set data.cache=FOLDER, or switch it off with --set data.cache=off."
        ) from error
    pixels = slot / f"{_hash([_VERSION, PIL.__version__, *map(file_stamp, paths)])}.pixels"
    index = pixels.with_suffix(".json")
    with FileLock(slot / "lock"):
        with suppress(OSError, ValueError), pixels.open("rb") as file:
            found = _Findings.model_validate(json.loads(index.read_bytes()))
            # A file may have failed for a passing reason, such as a decoder not yet installed.
            retried = decode_batches((paths[row] for row in found.failures), frame)
            if not any(len(batch.images) for batch in retried):
                return shard(file, found)
        remove_partials(slot)
        for outdated in [*slot.glob("*.json"), *slot.glob("*.pixels")]:
            with suppress(PermissionError):  # Windows keeps a file that another run has mapped
                outdated.unlink()
        with replacing(pixels) as partial, partial.open("wb") as output:
            found = _decode(name, paths, frame, output if keep_pixels else None)
        write_json(index, found.model_dump())
        with pixels.open("rb") as file:
            return shard(file, found)


def _hash(parts: Sequence[object]) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def _decode(name: str, paths: Sequence[str], frame: Frame, file: IO[bytes] | None) -> _Findings:
    found = _Findings(digests=[], failures={}, blank=[])
    black = np.zeros((*frame.size, 3), np.uint8)
    with Bar(f"Decoding {name}", len(paths)) as bar:
        for batch in decode_batches(paths, frame):
            images = iter(batch.images)
            for position in range(len(batch.paths)):
                if failure := batch.failures.get(position):
                    found.failures[len(found.digests)] = failure.message
                image = black if failure else next(images)
                if not failure and is_blank(image):
                    found.blank.append(len(found.digests))
                found.digests.append(0 if failure else digest(image))
                if file:
                    file.write(image.tobytes())
            bar.advance(len(batch.paths))
    if file:
        file.flush()
    return found
