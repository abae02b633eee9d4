"""Parquet files, also with the images inside, as the Hugging Face hub stores them.

Such an image is named `FILE.parquet/COLUMN/ROW_NAME`, by the numbers of its column and its row.
It is unpacked into the cache when it is first needed.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from modekit.core.errors import InputError
from modekit.core.files import cache_home, remove_partials, scratch_folder

SUFFIX = ".parquet"
_INSIDE = re.compile(r"(.*\.parquet)/(\d+)/(\d+_[^/]*)")
_ROWS_AT_ONCE = 256


def read_parquet(path: Path) -> Iterator[dict[str, Any]]:
    """The rows, with names in place of the images' bytes and of the classes' numbers."""
    with _opened(path) as file:
        metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", b"{}"))
        features = metadata.get("info", {}).get("features") or {}
        names = {key: kind["names"] for key, kind in features.items() if "names" in kind}
        for number, row in enumerate(_rows(file)):
            for column, (key, value) in enumerate(row.items()):
                if image := _image(value, number):
                    row[key] = f"{path.name}/{column}/{image[0]}"
                elif isinstance(value, dict) and "path" in value:
                    row[key] = value["path"]
                elif key in names and isinstance(value, int):
                    row[key] = names[key][value] if value >= 0 else None
            yield row


def is_inside(file: str) -> bool:
    return ".parquet/" in file and bool(_INSIDE.fullmatch(file))


def image_path(root: Path, file: str) -> str:
    """Where an image of a data set can be opened."""
    if ".parquet/" in file and (match := _INSIDE.fullmatch(file)) and (root / match[1]).is_file():
        return str(_unpacked(root / match[1], int(match[2])) / match[3])
    return os.path.join(root, file)  # noqa: PTH118 (five times faster)


def _unpacked(path: Path, column: int) -> Path:
    status = path.stat()
    stamp = ascii((status.st_ino, status.st_size, status.st_mtime_ns, column))
    folder = cache_home() / "parquet" / f"{path.stem}-{sha256(stamp.encode()).hexdigest()[:16]}"
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    remove_partials(folder.parent)
    with scratch_folder(folder.parent) as scratch, _opened(path) as file:
        (scratch / "images").mkdir()
        key = file.schema_arrow.names[column]
        for number, row in enumerate(_rows(file, [key])):
            if image := _image(row[key], number):
                (scratch / "images" / image[0]).write_bytes(image[1])
        with suppress(OSError):  # another process was quicker
            (scratch / "images").rename(folder)
    return folder


def _image(cell: object, row: int) -> tuple[str, bytes] | None:
    fields = cell if isinstance(cell, dict) else {"bytes": cell}
    if not isinstance(content := fields.get("bytes"), bytes):
        return None
    name = re.sub(r"[^\w.-]", "_", Path(str(fields.get("path") or "image")).name)
    return f"{row:06}_{name[-60:]}", content


def _rows(file: Any, columns: list[str] | None = None) -> Iterator[dict[str, Any]]:
    for batch in file.iter_batches(_ROWS_AT_ONCE, columns=columns):
        yield from batch.to_pylist()


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError as error:
        raise InputError(f"{path} needs modekit's extra 'parquet': pip install pyarrow.") from error
    try:
        with parquet.ParquetFile(path) as file:
            yield file
    except (ArrowException, OSError, ValueError, LookupError) as error:
        if isinstance(error, OSError) and error.errno:  # the disk's fault, not the file's
            raise
        raise InputError(f"{path} is damaged, or is not a Parquet file: {error}") from error
