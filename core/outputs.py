"""Knowing modekit's own outputs. They are never data, and each replaces only a file of its kind."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Literal

from modekit.core.errors import InputError
from modekit.core.files import StrPath, check_output, open_bytes
from modekit.core.images import is_image_name

PICTURE_MARK = "Drawn by modekit"

Kind = Literal[
    "picture",
    "report",
    "labelling page",
    "table of predictions",
    "table of mistakes",
    "model",
    "file of embeddings",
]

_START, _END = 4096, 2**22  # a PDF and an ONNX file have their marks near the end
_PAGE = rb"\A\s*<!doctype html>.{0,300}img-src data:; style-src 'unsafe-inline'"
_ROWS = rb"\A(\xef\xbb\xbf)?"
_SIGNS: dict[Kind, bytes] = {
    "picture": PICTURE_MARK.encode(),
    "report": _PAGE + b'">',
    "labelling page": _PAGE + b"; script-src",
    "table of predictions": _ROWS
    + rb'(path,label,confidence\b|\{"path": "[^\n]*", "confidence": )',
    "table of mistakes": _ROWS + rb"path,label,predicted,confidence\b",
    "file of embeddings": rb"\APK\x03\x04.{26}modekit\.npy",
    "model": rb'\x07modekit\x12.{1,5}\{"format":',
}


def is_own_folder(files: Collection[str]) -> bool:
    """Whether a folder with these files is a run or a sweep."""
    return "sweep.json" in files or ("run.json" in files and "split.json" in files)


def is_own_file(path: Path) -> bool:
    """Whether this is a picture that modekit drew, or a file of its predictions or mistakes."""
    if is_image_name(path.name):
        return _is_a(path, "picture")
    return _is_a(path, "table of predictions") or _is_a(path, "table of mistakes")


def protect(output: StrPath | None, kind: Kind) -> None:
    """Refuse an output that would replace a file of another kind, before any work is done."""
    if output is None:
        return
    check_output(path := Path(output))
    if path.is_file() and path.stat().st_size and not _is_a(path, kind):
        raise InputError(
            f"{path} exists, and is no {kind} of modekit's, so it is not replaced. "
            "Give another name to write to, or delete it."
        )


def _is_a(path: Path, kind: Kind) -> bool:
    with suppress(OSError):
        if path.is_file():
            with open_bytes(path) as file:
                content = file.read(_START)
                if path.suffix.lower() in (".pdf", ".onnx"):
                    file.seek(max(_START, os.fstat(file.fileno()).st_size - _END))
                    content += file.read()
            return bool(re.search(_SIGNS[kind], content, re.DOTALL))
    return False
