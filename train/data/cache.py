"""Images decoded once, into a file of raw pixels that is mapped into memory."""

import hashlib
import os
import tempfile
from base64 import b64decode, b64encode
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import IO, Literal

import numpy as np
import PIL
from filelock import FileLock
from pydantic import BaseModel

from modekit.core.console import Bar
from modekit.core.data.copies import COARSE, Thumbnails, thumbnails
from modekit.core.errors import InputError
from modekit.core.files import (
    cache_home,
    file_stamp,
    read_json,
    remove_partials,
    replacing,
    write_json,
)
from modekit.core.images import Frame, Pixels
from modekit.core.loading import KEY, Keys, decode_batches, digest, identified, is_blank
from modekit.core.scores import Integers

_VERSION = 3  # raise it when the decoder gives other pixels

Keep = Literal["stored", "scratch", "none"]


class _OnDemand:
    """Pixels that are not stored. With a `scratch` file, none is decoded twice by this process."""

    def __init__(self, keys: Keys, frame: Frame, scratch: IO[bytes] | None, filled: bool) -> None:
        self._keys, self._frame, self._has = keys, frame, np.full(len(keys), filled)
        shape = (len(keys), *frame.size, 3)
        self._kept = np.memmap(scratch, np.uint8, "r+", 0, shape) if scratch else None

    def __getitem__(self, rows: Integers) -> Pixels:
        if self._kept is None:
            return self._decode(rows)
        if len(lacking := rows[~self._has[rows]]):
            self._kept[lacking], self._has[lacking] = self._decode(lacking), True
        return self._kept[rows]

    def _decode(self, rows: Integers) -> Pixels:
        batches = decode_batches(self._keys["path"][rows], self._frame, 8)
        images = np.concatenate([batch.images for batch in batches])
        for (path, _, expected), found in zip_longest(self._keys[rows], map(digest, images)):
            if found != int(expected):
                raise InputError(f"{path} has changed since this run began. Start again.")
        return images


@dataclass(frozen=True)
class Shard:
    """One row for each file. A broken file's keys are 0, and its cause is in `failures`.

    `blank` are the rows that are nearly one colour.
    """

    pixels: Pixels | _OnDemand
    keys: Keys
    failures: dict[int, str]
    blank: list[int]
    thumbnails: Thumbnails


class _Findings(BaseModel):
    """What is stored beside the pixels."""

    ids: list[int] = []
    digests: list[int] = []
    failures: dict[int, str] = {}
    blank: list[int] = []
    thumbnails: list[str] = []  # of each batch, in Base64


def cache_folder(setting: str) -> Path | None:
    if setting == "auto":
        setting = str(cache_home())
    return None if setting.lower() in ("off", "false", "none") else Path(setting).expanduser()


def load_shard(
    name: str,
    paths: Sequence[str],
    frame: Frame,
    cache: Path | None,
    keep: Keep = "stored",
    side: int = COARSE,
) -> Shard:
    """The images at `paths`, which make up the domain `name`.

    A domain has one slot for each frame, so that an entry replaces the one that it outdates.
    Unless the pixels are `stored`, it holds only their keys, and thumbnails of this `side`.
    """

    def shard(found: _Findings, file: IO[bytes] | None, filled: bool = True) -> Shard:
        keys = np.zeros(len(paths), KEY)
        keys["path"], keys["id"], keys["digest"] = paths, found.ids, found.digests
        pixels: Pixels | _OnDemand
        if file and keep == "stored":
            pixels = np.memmap(file, np.uint8, "r", shape=(len(paths), *frame.size, 3))
        else:
            pixels = _OnDemand(keys, frame, file, filled and file is not None)
        small = np.frombuffer(b"".join(map(b64decode, found.thumbnails)), np.uint8)
        return Shard(
            pixels, keys, found.failures, found.blank, small.reshape(len(paths), 3 + side**2)
        )

    def scratch() -> AbstractContextManager[IO[bytes] | None]:
        return nullcontext() if keep == "none" else tempfile.TemporaryFile(dir=cache)

    if cache is None:
        with scratch() as file:
            return shard(_decode(name, paths, frame, file, side), file)
    home = os.path.commonpath([Path(paths[0]).absolute(), Path(paths[-1]).absolute()])
    slot = cache / _hash([home, name, frame, keep == "stored"])
    try:
        slot.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot use the cache {cache}: {error.strerror}. Move it with "
            "--set data.cache=FOLDER, or switch it off with --set data.cache=off."
        ) from error
    pixels = slot / f"{_hash([_VERSION, side, PIL.__version__, *map(file_stamp, paths)])}.pixels"
    index = pixels.with_suffix(".json")
    with FileLock(slot / "lock"):
        with suppress(OSError, ValueError, InputError):
            found = read_json(index, _Findings)
            # A file may have failed for a passing reason, such as a decoder not yet installed.
            retried = decode_batches((paths[row] for row in found.failures), frame)
            if not any(len(batch.images) for batch in retried):
                with pixels.open("rb") if keep == "stored" else scratch() as file:
                    return shard(found, file, filled=False)
        remove_partials(slot, sole_writer=True)
        for outdated in [*slot.glob("*.json"), *slot.glob("*.pixels")]:
            with suppress(PermissionError):  # Windows keeps a file that another run has mapped
                outdated.unlink()
        if keep == "stored":
            with replacing(pixels) as partial, partial.open("wb") as output:
                found = _decode(name, paths, frame, output, side)
        with pixels.open("rb") if keep == "stored" else scratch() as file:
            if keep != "stored":
                found = _decode(name, paths, frame, file, side)
            write_json(index, found, indent=None)
            return shard(found, file)


def _hash(parts: Sequence[object]) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def _decode(
    name: str, paths: Sequence[str], frame: Frame, file: IO[bytes] | None, side: int
) -> _Findings:
    found = _Findings()
    with Bar(f"Decoding {name}", len(paths)) as bar:
        for batch, keys in identified(paths, frame):
            first, images = len(found.ids), np.zeros((len(keys), *frame.size, 3), np.uint8)
            images[batch.readable] = batch.images
            found.failures |= {first + row: each.message for row, each in batch.failures.items()}
            found.blank += (
                first + i for i in np.flatnonzero(keys["id"]).tolist() if is_blank(images[i])
            )
            found.ids += keys["id"].tolist()
            found.digests += keys["digest"].tolist()
            found.thumbnails.append(b64encode(thumbnails(images, side).tobytes()).decode())
            if file:
                file.write(images.data)
            bar.advance(len(keys))
    if file:
        file.flush()
    return found
