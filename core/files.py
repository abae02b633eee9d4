"""Writing files whole or not at all, and reading the text files that users write."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from modekit.core.errors import InputError

StrPath = str | os.PathLike[str]
_PARTIAL = ".partial-"


def cache_home() -> Path:
    """Where modekit keeps what it can make again."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("MODEKIT_CACHE") or caches / "modekit")


def check_output(path: Path) -> None:
    """Make the folder for `path`, or refuse it, before any work is spent on its content."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file to write.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {path.parent}: {error.strerror}.") from error


def require_empty(folder: Path) -> None:
    if folder.is_file() or any(not path.name.startswith(".") for path in folder.glob("*")):
        raise InputError(f"{folder} exists and is not an empty folder. Give another --out.")


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A temporary folder, which `remove_partials` finds if its writer is killed."""
    with tempfile.TemporaryDirectory(dir=parent, prefix=_PARTIAL) as folder:
        yield Path(folder)


def remove_partials(folder: Path) -> None:
    """Delete what killed writers left behind. The caller holds the folder's lock."""
    for scratch in folder.glob(f"{_PARTIAL}*"):
        shutil.rmtree(scratch)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary name, which takes the place of `path` once the block has succeeded.

    It has a folder to itself, as some libraries write files of their own beside the one asked for.
    """
    check_output(path)
    try:
        with scratch_folder(path.parent) as scratch:
            partial = scratch / path.name
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    except OSError as error:
        if error.filename is None or _PARTIAL in str(error.filename):
            error.filename = str(path)
        raise


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, document: object, indent: int | None = 2) -> None:
    write_text(path, json.dumps(document, indent=indent) + "\n")


def read_text(path: Path) -> str:
    """A UTF-8 file, with or without a byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
