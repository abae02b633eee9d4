"""Files that lie with the images and were not read, though they may matter."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from modekit.core.data import workbook
from modekit.core.data.dataset import Problem
from modekit.core.data.names import split_in
from modekit.core.data.walk import Folder
from modekit.core.files import open_bytes
from modekit.core.images import is_image_name

_OTHER_IMAGES = {
    *(".nii", ".mha", ".npy", ".exr", ".hdr", ".fits", ".svs", ".czi", ".nd2"),
    *(".raw", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".jxl", ".psd", ".tga", ".mpo", ".j2k"),
}
_TABLES = {".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".arrow", ".mat", ".numbers"}
_TABLES |= {*workbook.SUFFIXES}
_MAYBE_LISTS = {".txt", ".lst", ".json", ".xml"}
_MOST_NAMED = 20
_ADVICE = "If it gives labels or splits, save them as CSV with the columns path, label and split."


def leftover_problems(
    root: Path, folders: Sequence[Folder], accounted: Collection[Path]
) -> Iterator[Problem]:
    known = {path.relative_to(root).as_posix() for path in accounted if path.is_relative_to(root)}
    by_suffix = defaultdict(list)
    for folder in folders:
        for name in folder.others:
            if (file := folder.file(name)) not in known:
                by_suffix[f".{name.rpartition('.')[2].lower()}" if "." in name else ""].append(file)
    for suffix, files in by_suffix.items():
        first, many = str(root / files[0]), len(files) > _MOST_NAMED
        if suffix in _OTHER_IMAGES or (many and not suffix):
            kind = f"{suffix} files" if suffix else "files without an extension"
            message = f"{len(files)} {kind}, which are not read as images; left out"
            yield Problem("unsupported", first, message)
        elif many and suffix in _TABLES | _MAYBE_LISTS:
            message = f"not used, nor are {len(files) - 1} more {suffix} files. {_ADVICE}"
            yield Problem("unused-table", first, message)
        else:
            for file in files:
                listed = suffix in _MAYBE_LISTS and (
                    split_in(Path(file).stem) or lists_images(root / file, folders)
                )
                if listed or suffix in _TABLES:
                    message = f"not used, as it is in no format that is read. {_ADVICE}"
                    yield Problem("unused-table", str(root / file), message)


def count_unsupported(folders: Sequence[Folder]) -> int:
    """Images in formats that are not read, but for those with a twin that is, as a raw file's."""
    count = 0
    for folder in folders:
        if others := [name for name in folder.others if name.lower().endswith((*_OTHER_IMAGES,))]:
            twins = {name.rpartition(".")[0] for name in folder.images}
            count += sum(name.rpartition(".")[0] not in twins for name in others)
    return count


def lists_images(path: Path, folders: Sequence[Folder]) -> bool:
    """Whether a text names several images, or starts most lines with the bare name of one."""
    with suppress(OSError), open_bytes(path) as file:
        text = file.read(2**16).decode(errors="replace")
        if len(set(filter(is_image_name, re.split(r"""[\s"'<>,;]+""", text)))) > 1:
            return True
        firsts = [line.rpartition("/")[2] for line in re.findall(r"(?m)^[^\s,;]+", text)]
        stems = {name.rpartition(".")[0] for folder in folders for name in folder.images}
        return len(firsts) > 1 and 2 * sum(name in stems for name in firsts) > len(firsts)
    return False
