"""Knowing modekit's own outputs, which are never data, and keeping them off its inputs."""

import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from modekit.core.errors import InputError
from modekit.core.files import StrPath, check_output, open_bytes
from modekit.core.images import is_image_name

PICTURE_MARK = "Drawn by modekit"

_OWN_ROWS = re.compile(
    rb"(\xef\xbb\xbf)?(path,label,(predicted,)?confidence\b"
    rb'|\{"path": ".*", "label": ".*", "confidence": )'
)
_LABEL_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".txt", ".xlsx")
_STORED_SUFFIXES = (".json", ".jsonl", ".safetensors")


def is_own_folder(files: Collection[str]) -> bool:
    """Whether a folder with these files is a run or a sweep."""
    return "sweep.json" in files or ("run.json" in files and "split.json" in files)


def is_own_file(path: Path) -> bool:
    """Whether this is a picture that modekit drew, or a file of its predictions or mistakes."""
    try:
        if not path.is_file():
            return False
        with open_bytes(path) as file:
            start = file.read(4096)
    except OSError:
        return False
    if is_image_name(path.name):
        return PICTURE_MARK.encode() in start
    return bool(_OWN_ROWS.match(start))


def is_data_name(name: str) -> bool:
    """Whether a file of this name could be an image, a table or a list of a data set."""
    return is_image_name(name) or name.lower().endswith(_LABEL_SUFFIXES)


def protect_inputs(output: StrPath | None, inputs: Iterable[StrPath | int]) -> None:
    """Refuse an output that would replace an input, under whatever name, or a part of a run.

    A folder among the `inputs` stands for the images and tables in it. No picture may join them.
    """
    if output is None:
        return
    path = Path(output)
    check_output(path)
    if not path.is_file():
        if _joins_images(path) and _any_among(_homes(path.parent), inputs):
            raise InputError(f"{path} would lie among the images. Give another folder.")
        return
    real = path.resolve()
    if _is_stored(real):
        raise InputError(f"{path} is part of a run or a sweep. Give another name to write to.")
    could_be_data = is_data_name(real.name) and real.stat().st_size and not is_own_file(real)
    if _any_among([path, *_homes(path)] if could_be_data else [path], inputs):
        raise InputError(
            f"{path} is among the inputs, and would be lost. Give another name to write to."
        )


def _homes(path: Path) -> set[Path]:
    """The folders above `path`, both as it is named and where its links lead."""
    return {*Path(os.path.normpath(path.absolute())).parents, *path.resolve().parents}


def _any_among(paths: Iterable[Path], inputs: Iterable[StrPath | int]) -> bool:
    protected = [path.stat() for path in paths if path.exists()]
    for source in inputs:
        with suppress(OSError, ValueError):
            found = os.stat(source)  # noqa: PTH116 (may be a file descriptor)
            if any(os.path.samestat(found, status) for status in protected):
                return True
    return False


def _joins_images(path: Path) -> bool:
    if not is_image_name(path.name):
        return False
    names = [file.name for file in path.parent.glob("[!.]*")]
    images = (path.with_name(name) for name in names if is_image_name(name))
    return not is_own_folder(names) and not all(map(is_own_file, images))


def _is_stored(path: Path) -> bool:
    home = path.parent.parent if path.parent.name == "records" else path.parent
    names = [name for name in ("run.json", "split.json", "sweep.json") if (home / name).exists()]
    return is_own_folder(names) and path.suffix in _STORED_SUFFIXES and not is_own_file(path)
