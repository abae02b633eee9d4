"""Predicting many files, with the results written as they come."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO, get_args

from modekit.core.console import Bar, log
from modekit.core.data.dataset import Problem
from modekit.core.data.listing import count_images, list_images
from modekit.core.errors import InputError, unknown
from modekit.core.files import StrPath, check_output
from modekit.core.loading import Failure
from modekit.infer.predictor import Predictor
from modekit.infer.resume import ExistingRows
from modekit.infer.rows import Columns, Format, Row, line
from modekit.infer.runtime import Device

_FORMATS: dict[str, Format] = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}


@dataclass(frozen=True)
class PredictResult:
    """`images` counts the rows made now, and `resumed` those that the file already had."""

    predictions: list[Row]
    failures: list[Failure]
    images: int
    resumed: int
    device: str


def predict(
    model: StrPath,
    paths: StrPath | Iterable[StrPath],
    *,
    out: StrPath | TextIO | None = None,
    format: Format | None = None,
    top_k: int = 1,
    probabilities: bool = False,
    min_confidence: float | None = None,
    resume: bool = False,
    keep: bool | None = None,
    device: Device = "auto",
    batch_size: int | None = None,
) -> PredictResult:
    """Predict files, folders and patterns; `-` stands for the paths on standard input.

    Args:
        model: An ONNX file that `export` wrote.
        paths: The images. Folders are read to any depth.
        out: A file or a stream, to which the rows are written as they come.
        format: `csv` or `jsonl`. By default the name of `out` decides.
        top_k: The labels for each image.
        probabilities: Add those of all classes.
        min_confidence: Mark the rows below it as uncertain.
        resume: Keep the rows that `out` has, and predict only the other paths.
        keep: Return the rows too. It is the default where there is no `out`.
        device: `auto`, `cpu`, `cuda` or `tensorrt`.
        batch_size: By default 8 on a CPU, and 64 on a GPU.

    Returns:
        The rows that were kept, and the images that could not be read, which raise nothing.

    Raises:
        InputError: The model cannot be opened, a path gives no image, or `out` cannot be resumed.
    """
    arguments = [os.fspath(p) for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    target = Path(out) if isinstance(out, str | os.PathLike) else out
    format = _format_of(target, format)
    if top_k < 1:
        raise InputError(f"--top-k must be 1 or more, not {top_k}.")
    if min_confidence is not None and not 0 <= min_confidence <= 1:
        raise InputError(f"--min-confidence must lie between 0 and 1, not {min_confidence}.")
    if resume and not isinstance(target, Path):
        raise InputError("--resume needs --out, the file to go on with.")
    predictor = Predictor(model, device=device, batch_size=batch_size, threads=1)
    columns = Columns(predictor.card.classes, top_k, probabilities, min_confidence)
    total = count_images(arguments)

    problems: list[Problem] = []
    waiting, resumed, end = list_images(arguments, problems), 0, 0
    if resume and isinstance(target, Path) and target.exists():
        existing = ExistingRows(target, format, predictor, columns)
        waiting, resumed, end = existing.without(waiting), existing.count, existing.end
        log.info("Resuming after %d rows", resumed)

    rows, failures, images = [], [], 0
    with _opened(target, end) as file, Bar("Predicting", total, resumed, beside=file) as bar:
        if file and not end:
            file.write(columns.header(format))
        for outcome in predictor.stream(waiting):
            bar.advance()
            if isinstance(outcome, Failure):
                log.warning("unreadable: %s: %s", outcome.path, outcome.message)
                failures.append(outcome)
                continue
            images += 1
            row = columns.row(outcome)
            if file:
                file.write(line(row, format))
                file.flush()
            if keep or (keep is None and not file):
                rows.append(row)
    for problem in problems:
        log.warning("%s: %s: %s", problem.kind, problem.path, problem.message)
    failures += (Failure(p.path, p.message) for p in problems if p.kind == "unreadable")
    return PredictResult(rows, failures, images, resumed, predictor.device)


def _format_of(target: Path | TextIO | None, format: Format | None) -> Format:
    if format is not None and format not in get_args(Format):
        raise unknown("format", format, get_args(Format))
    if not isinstance(target, Path):
        return format or "csv"
    check_output(target)
    if chosen := format or _FORMATS.get(target.suffix.lower()):
        return chosen
    raise InputError(f"{target}: end the name in .csv or .jsonl, or give --format.")


@contextmanager
def _opened(target: Path | TextIO | None, end: int) -> Iterator[TextIO | None]:
    if not isinstance(target, Path):
        yield target
        return
    if end:
        os.truncate(target, end)
    with target.open("a" if end else "w", encoding="utf-8", errors="surrogateescape") as file:
        yield file
