"""The images that files, folders and patterns name, one at a time and in a stable order."""

import glob
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from modekit.core.data.dataset import Entry, Problem, name_key
from modekit.core.data.walk import Folder, walk
from modekit.core.errors import InputError
from modekit.core.images import is_image_name

STDIN = "-"


def read_any_folders(
    folders: Iterable[Folder], domain: str, classes: Collection[str] = ()
) -> Iterator[Entry]:
    """Every image, in whatever layout. The nearest folder named after a class labels it."""
    known = {name_key(name) for name in classes}
    for folder in folders:
        label = next((name for name in reversed(folder.parts) if name_key(name) in known), "")
        yield from (Entry(folder.file(name), label, domain) for name in folder.images)


def list_images(arguments: Iterable[str], problems: list[Problem]) -> Iterator[str]:
    """Folders are read to any depth. `-` reads one path a line from standard input.

    Unlike an index, this holds one folder's names at a time.
    """
    for argument in arguments:
        if argument == STDIN:
            lines = (os.fsdecode(line).lstrip("\ufeff").rstrip("\r\n") for line in sys.stdin.buffer)
            yield from (line for line in lines if line.strip())
        elif (root := Path(argument)).is_dir():
            for folder in walk(root, problems):
                prefix = root.joinpath(*folder.parts)
                yield from (os.path.join(prefix, n) for n in folder.images)  # noqa: PTH118 (speed)
        elif os.path.lexists(argument) or not glob.has_magic(argument):
            yield argument
        else:
            matches = sorted(glob.glob(argument, recursive=True))  # noqa: PTH207 (may be absolute)
            if "**" in argument:  # the folders that it matches hold files that it matches too
                yield from filter(is_image_name, matches)
            else:
                wanted = (name for name in matches if is_image_name(name) or Path(name).is_dir())
                yield from list_images(wanted, problems)


def count_images(arguments: Sequence[str]) -> int | None:
    """How many images there are, if that can be known. Refuses an argument that gives none."""
    total = 0
    for argument in arguments:
        if argument == STDIN:
            continue
        if not os.path.lexists(argument) and not glob.has_magic(argument):
            raise InputError(f"{argument} does not exist. Give images, folders or patterns.")
        if not (count := sum(1 for _ in list_images([argument], []))):
            verb = "holds" if Path(argument).is_dir() else "matches"
            raise InputError(f"{argument} {verb} no images.")
        total += count
    return None if STDIN in arguments else total
