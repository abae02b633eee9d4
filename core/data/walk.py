"""Walking a folder tree: in a stable order, past clutter, and to an end."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from modekit.core.data.dataset import Problem
from modekit.core.dicom import has_bare_name, is_dicom_file
from modekit.core.errors import InputError
from modekit.core.images import is_image_name
from modekit.core.outputs import is_own_file, is_own_folder

MAX_DEPTH = 32
_FEW_PICTURES = 8
_CLUTTER = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})


@dataclass(frozen=True)
class Folder:
    """The files of one folder. `parts` is its path from the root."""

    parts: tuple[str, ...]
    images: list[str]
    others: list[str]

    def file(self, name: str) -> str:
        return "/".join((*self.parts, name))


def walk(root: Path, problems: list[Problem]) -> Iterator[Folder]:
    """Every folder under `root`, by name. What could not be entered is added to `problems`.

    Links are followed, except back to a folder that was met at a lesser depth. Runs, sweeps
    and the pictures that modekit drew are passed over.
    """
    depths: dict[tuple[int, int], int] = {}
    if root.resolve().parent != root.resolve():  # a link upwards must not take in the neighbours
        depths = {_identity(parent): -1 for parent in root.resolve().parents}
    stack: list[tuple[str, ...]] = [()]
    depths[_identity(root)] = 0
    while stack:
        parts = stack.pop()
        path = root.joinpath(*parts)
        if len(parts) > MAX_DEPTH:
            raise InputError(f"{path} lies deeper than the limit of {MAX_DEPTH} folders.")
        folder, children = Folder(parts, [], []), []
        try:
            with os.scandir(path) as found:
                for entry in found:
                    if entry.name.startswith((".", "~$")) or entry.name in _CLUTTER:
                        continue
                    if _is_folder(entry):
                        children.append(entry.name)
                    elif is_image_name(entry.name) or (
                        has_bare_name(entry.name) and is_dicom_file(entry.path)
                    ):
                        folder.images.append(entry.name)
                    else:
                        folder.others.append(entry.name)
            if parts and is_own_folder(folder.others):
                continue
            if _may_have_own_pictures(path, folder):
                folder.images[:] = [name for name in folder.images if not is_own_file(path / name)]
            for child in sorted(children, reverse=True):
                if depths.setdefault(_identity(path / child), len(parts) + 1) > len(parts):
                    stack.append((*parts, child))
                else:
                    message = "a link back to a folder already read; not followed"
                    problems.append(Problem("link", str(path / child), message))
        except OSError as error:
            problems.append(Problem("unreadable", str(path), str(error.strerror)))
        folder.images.sort()
        folder.others.sort()
        yield folder


def _may_have_own_pictures(path: Path, folder: Folder) -> bool:
    """Opening files is slow. So only small folders are looked into, and deep ones at one file."""
    if not 0 < len(folder.images) <= _FEW_PICTURES:
        return False
    return len(folder.parts) <= 1 or is_own_file(path / min(folder.images))


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False
