"""Finding the files that a table names, where it gives no folder or no extension."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from modekit.core.data import parquet
from modekit.core.data.names import name_key, split_in
from modekit.core.data.walk import Folder
from modekit.core.images import is_image_name

_SAMPLE = 100
_UPLOAD = re.compile(r".*/upload/\d+/(?:[0-9a-f]{8}-)?")  # Label Studio's


def sample(names: Sequence[str]) -> list[str]:
    return [name for name in names[:: max(1, len(names) // _SAMPLE)] if name]


class Locator:
    """Turns the names in tables into paths from `root`. `folders` is called only if need be."""

    def __init__(self, root: Path, folders: Callable[[], Sequence[Folder]]) -> None:
        self.root, self._folders = root, folders

    def literal(self, table: Path) -> Callable[[str], str]:
        """A name, taken as a path from the table's folder."""
        home = table.parent.relative_to(self.root).as_posix()

        def path(name: str) -> str:
            name = name.replace("\\", "/").removeprefix("./")
            return name if home == "." else posixpath.normpath(posixpath.join(home, name))

        return path

    def are_paths(self, table: Path, names: Sequence[str]) -> bool:
        """If some names are paths, all are. So a missing file is never taken for its namesake."""
        files = map(self.literal(table), sample(names))
        return any(parquet.is_inside(file) or _is_file(self.root / file) for file in files)

    def search(self, table: Path, name: str) -> list[str]:
        """The images whose paths end like the name. Of several, those that go with the table."""
        if "/" in name:
            name = unquote(_UPLOAD.sub("", name).rpartition("?d=")[2].partition("?")[0])
        wanted = name_key(name.replace("\\", "/")).split("/")
        found = [
            file
            for file, folders in self._by_name.get(wanted[-1], [])
            if all(a == b for a, b in zip(folders[::-1], wanted[-2::-1], strict=False))
        ]
        if len(found) > 1:
            home = self.literal(table)("x")[:-1]
            found = [file for file in found if file.startswith(home)] or found
            if split := split_in(table.stem):
                found = [f for f in found if split in map(split_in, f.split("/")[:-1])] or found
        return found

    def names_images(self, table: Path, names: Sequence[str]) -> bool:
        some = sample(names)
        if self.are_paths(table, some):
            return any(is_image_name(name) or parquet.is_inside(name) for name in some)
        return 2 * sum(bool(self.search(table, name)) for name in some) >= max(len(some), 1)

    @cached_property
    def _by_name(self) -> dict[str, list[tuple[str, list[str]]]]:
        found = defaultdict(list)
        for folder in self._folders():
            parts = [name_key(part) for part in folder.parts]
            for name in folder.images:
                key, place = name_key(name), (folder.file(name), parts)
                found[key].append(place)
                found[key.rpartition(".")[0]].append(place)
        return found


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # a cell too long for a name
        return False
