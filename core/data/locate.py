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

_SAMPLE, _MOST = 100, 0.9
_UPLOAD = re.compile(r".*/upload/\d+/([0-9a-f]{8}-)?")  # Label Studio's, with its prefix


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

    def finder(
        self, table: Path, names: Sequence[str], standard: bool
    ) -> Callable[[str], list[str]]:
        """What each of a column's names could mean. A missing file is not taken for a namesake.

        So if most names are paths, all are; in a `standard` table, if any is. And if most images
        lie in the table's folder, or in one named like its split, no other is searched.
        """
        literal, some = self.literal(table), sample(names)
        paths = sum(self._exists(literal(name)) for name in some)
        if paths and (standard or paths >= _MOST * len(some)):
            return lambda name: [literal(name)]
        home, split = literal("x")[:-1], split_in(table.stem)
        near = [lambda file: file.startswith(home)]
        if split:
            near.append(lambda file: split in map(split_in, file.split("/")[:-1]))
        found = list(filter(None, map(self._search, some)))
        always = [2 * sum(any(map(test, each)) for each in found) > len(found) for test in near]

        def find(name: str) -> list[str]:
            if paths and self._exists(literal(name)):
                return [literal(name)]
            files = self._search(name)
            for test, strictly in zip(near, always, strict=True):
                files = list(filter(test, files)) or ([] if strictly else files)
            return files or [literal(name)]

        return find

    def names_images(self, table: Path, names: Sequence[str]) -> bool:
        some = sample(names)
        if paths := list(filter(self._exists, map(self.literal(table), some))):
            return any(is_image_name(path) or parquet.is_inside(path) for path in paths)
        return 2 * sum(bool(self._search(name)) for name in some) >= max(len(some), 1)

    def _exists(self, file: str) -> bool:
        try:
            return parquet.is_inside(file) or (self.root / file).is_file()
        except OSError:  # a cell too long for a name
            return False

    def _search(self, name: str) -> list[str]:
        """The images whose paths end like the name."""
        if "/" not in name:
            return self._ending_in(name)
        name = unquote(name.rpartition("?d=")[2].partition("?")[0])
        return self._ending_in(_UPLOAD.sub(r"\1", name)) or self._ending_in(_UPLOAD.sub("", name))

    def _ending_in(self, name: str) -> list[str]:
        wanted = name_key(name.replace("\\", "/")).split("/")
        return [
            file
            for file, folders in self._by_name.get(wanted[-1], [])
            if all(a == b for a, b in zip(folders[::-1], wanted[-2::-1], strict=False))
        ]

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
