"""Writing files whole or not at all, and reading the text files that users write."""

import json
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TypeVar

from filelock import FileLock, Timeout
from platformdirs import user_cache_path
from pydantic import TypeAdapter, ValidationError

from modekit.core.errors import InputError, explain

T = TypeVar("T")
StrPath = str | os.PathLike[str]
_PARTIAL, _LOCK = ".partial-", ".lock"
_SECONDS_TO_LOCK = 60


def cache_home() -> Path:
    """Where modekit keeps what it can make again."""
    return Path(os.environ.get("MODEKIT_CACHE") or user_cache_path("modekit", appauthor=False))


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
    """A temporary folder, which `remove_partials` finds if its writer is killed.

    It is not private, as `tempfile`'s are: on Windows, a file moved out of those stays so.
    """
    folder = parent / f"{_PARTIAL}{secrets.token_hex(6)}"
    folder.mkdir()
    try:
        with FileLock(folder / _LOCK):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_partials(folder: Path, sole_writer: bool = False) -> None:
    """Delete what killed writers left behind. A living writer holds its scratch folder's lock.

    A new, empty one may be about to be locked, unless the caller is the folder's `sole_writer`.
    """
    for scratch in folder.glob(f"{_PARTIAL}*"):
        with suppress(OSError):  # which a Timeout is too
            old = time.time() - scratch.stat().st_mtime > _SECONDS_TO_LOCK
            if sole_writer or old or any(path.name != _LOCK for path in scratch.iterdir()):
                with FileLock(scratch / _LOCK, blocking=False):
                    pass
                shutil.rmtree(scratch)


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Keep other processes of modekit from writing `path` meanwhile."""
    real = path.resolve()
    lock = FileLock(real.with_name(f".{real.name}{_LOCK}"), blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"Another process is writing {path}. Wait for it to end.") from None
    except PermissionError:  # the file may be writable though its folder is not
        pass
    try:
        yield
    finally:
        lock.release()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary name, which takes the place of `path` once the block has succeeded.

    It has a folder to itself, as some libraries write files of their own beside the one asked for.
    """
    check_output(path)
    with naming(path), scratch_folder(path.parent) as scratch:
        partial = scratch / path.name
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)


@contextmanager
def naming(output: object) -> Iterator[None]:
    """A failure to write, as on a full disk, names `output`, and not a temporary file."""
    try:
        yield
    except OSError as error:
        if error.filename is None or _PARTIAL in str(error.filename):
            error.filename = str(output)
        raise


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, document: object, indent: int | None = 2) -> None:
    """It may hold pydantic's models. Its text is never in memory as a whole."""
    with replacing(path) as partial, partial.open("w", encoding="ascii", newline="\n") as file:
        json.dump(document, file, indent=indent, default=dict)
        file.write("\n")


def open_bytes(path: StrPath) -> IO[bytes]:
    """Open a file to read. A named pipe that nobody writes to is empty, and does not hang."""

    def opener(name: str, flags: int) -> int:
        if not hasattr(os, "O_NONBLOCK"):
            return os.open(name, flags)
        descriptor = os.open(name, flags | os.O_NONBLOCK)
        os.set_blocking(descriptor, True)
        return descriptor

    return open(path, "rb", opener=opener)


def file_stamp(path: str) -> str:
    """What changes whenever the file does."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):  # a table can name what no file system can
        return ""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def read_text(path: Path, encoding: str | None = None, remedy: str = "") -> str:
    """A text file, by default in UTF-8, with or without a byte-order mark."""
    try:
        return path.read_text(encoding or "utf-8").removeprefix("\ufeff")
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding or 'UTF-8'} text. Save it again as UTF-8{remedy}."
        ) from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def read_json(
    path: Path, kind: type[T], newest: int | None = None, remedy: str = "", **more: object
) -> T:
    try:
        return parse_json(path.read_bytes(), kind, path, newest, remedy, **more)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def parse_json(
    text: str | bytes,
    kind: type[T],
    name: object,
    newest: int | None,
    remedy: str = "",
    **more: object,
) -> T:
    """A stored document, with `more` fields. A `format` above the `newest` is refused."""
    try:
        document = json.loads(text)  # pydantic's parser refuses a file name that is not UTF-8
        if newest and (found := document["format"]) > newest:
            raise InputError(
                f"{name} has format {found}, and this modekit reads up to format {newest}. "
                "Install a newer modekit."
            )
        return TypeAdapter(kind).validate_python(document | more if more else document)
    except (ValueError, KeyError, TypeError) as error:
        cause = explain(error) if isinstance(error, ValidationError) else repr(error)
        raise InputError(f"{name} is damaged: {cause}. {remedy}".strip()) from error
