"""From files, folders and patterns to image paths, one at a time and in a stable order."""

import glob
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from modekit.core.data.dataset import Problem
from modekit.core.data.walk import image_paths
from modekit.core.errors import InputError
from modekit.core.images import is_image_name

STDIN = "-"


def expand(arguments: Iterable[str], problems: list[Problem]) -> Iterator[str]:
    """Folders are read to any depth. `-` reads one path a line from standard input."""
    for argument in arguments:
        if argument == STDIN:
            lines = (os.fsdecode(line).lstrip("\ufeff").rstrip("\r\n") for line in sys.stdin.buffer)
            yield from (line for line in lines if line.strip())
        elif Path(argument).is_dir():
            yield from image_paths(Path(argument), problems)
        elif os.path.lexists(argument) or not glob.has_magic(argument):
            yield argument
        else:
            matches = sorted(glob.glob(argument, recursive=True))  # noqa: PTH207 (may be absolute)
            if "**" in argument:  # the folders that it matches hold files that it matches too
                yield from filter(is_image_name, matches)
            else:
                wanted = (name for name in matches if is_image_name(name) or Path(name).is_dir())
                yield from expand(wanted, problems)


def count_images(arguments: Sequence[str]) -> int | None:
    """How many images there are, if that can be known. Refuses an argument that gives none."""
    total = 0
    for argument in arguments:
        if argument == STDIN:
            continue
        if not os.path.lexists(argument) and not glob.has_magic(argument):
            raise InputError(f"{argument} does not exist. Give images, folders or patterns.")
        if not (count := sum(1 for _ in expand([argument], []))):
            verb = "holds" if Path(argument).is_dir() else "matches"
            raise InputError(f"{argument} {verb} no images.")
        total += count
    return None if STDIN in arguments else total
