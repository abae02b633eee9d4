"""Predicting many files, with the results written as they come."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TextIO, get_args

from modekit.core.console import Bar, log
from modekit.core.data.dataset import Problem
from modekit.core.data.listing import count_images, list_images
from modekit.core.data.reading import GivenRange, with_range
from modekit.core.errors import InputError, unknown
from modekit.core.files import StrPath, check_output, naming, sole_writer
from modekit.core.images import is_image_name
from modekit.core.loading import Failure
from modekit.core.outputs import protect
from modekit.core.predictions import warn_of_blank
from modekit.core.results import Brief
from modekit.infer.predictor import Predictor
from modekit.infer.resume import ExistingRows, note_model
from modekit.infer.rows import Columns, Format, Row, flat, line
from modekit.infer.runtime import Device

if TYPE_CHECKING:
    from pandas import DataFrame

_FORMATS: dict[str, Format] = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}


@dataclass(frozen=True, repr=False)
class PredictResult(Brief):
    """`images` counts the rows made now, and `resumed` those that the file already had."""

    predictions: list[Row]
    failures: list[Failure]
    images: int
    resumed: int
    device: str

    _shown = "images resumed device"

    def to_frame(self) -> "DataFrame":
        """The rows that were kept. With `probabilities`, each class has a column `p_NAME`."""
        import pandas

        return pandas.DataFrame(map(flat, self.predictions))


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
    pixel_range: GivenRange = None,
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
        min_confidence: Mark the rows below it as uncertain. By default the file's, if it has one.
        resume: Keep the rows that `out` has, and predict only the other paths.
        keep: Return the rows too. It is the default where there is no `out`.
        pixel_range: Black and white in images of more than 8 bits, in place of the file's.
        device: `auto`, `cpu`, `cuda` or `tensorrt`.
        batch_size: By default 8 on a CPU, and 64 on a GPU.

    Returns:
        The rows that were kept, and the images that could not be read, which raise nothing.

    Raises:
        InputError: The model cannot be opened, a path gives no image, or `out` is another file, is
            being written by another process, or cannot be resumed.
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
    predictor = with_range(predictor, pixel_range)
    columns = Columns.of(predictor.card, top_k, probabilities, min_confidence)
    total = count_images(arguments)

    problems: list[Problem] = []
    waiting, resumed, end = list_images(arguments, problems), 0, 0
    rows, failures, images, blank = [], [], 0, list[str]()
    with ExitStack() as stack:
        if isinstance(target, Path) and (target.is_file() or not target.exists()):
            if not resume:  # which checks more closely
                protect(target, "table of predictions")
            stack.enter_context(sole_writer(target))
            if resume and target.exists():
                existing = ExistingRows(target, format, predictor, columns)
                waiting, resumed, end = existing.without(waiting), existing.count, existing.end
                log.info("Resuming after %d rows", resumed)
            note_model(target, predictor.card)
        file = stack.enter_context(_opened(target, end))
        bar = stack.enter_context(Bar("Predicting", total, resumed, beside=file))
        if file and not end:
            file.write(columns.header(format))
        for outcome in predictor.stream(waiting):
            bar.advance()
            if isinstance(outcome, Failure):
                log.warning("unreadable: %s: %s", outcome.path, outcome.message)
                failures.append(outcome)
                continue
            images += 1
            blank += [str(outcome.path)] * outcome.blank
            row = columns.row(outcome)
            if file:
                file.write(line(row, format))
                file.flush()
            if keep or (keep is None and not file):
                rows.append(row)
    warn_of_blank(blank, predictor.card.frame)
    for problem in problems:
        log.warning("%s", problem)
    failures += (Failure(p.path, p.message) for p in problems if p.kind == "unreadable")
    return PredictResult(rows, failures, images, resumed, predictor.device)


def _format_of(target: Path | TextIO | None, format: Format | None) -> Format:
    if format is not None and format not in get_args(Format):
        raise unknown("format", format, get_args(Format))
    if not isinstance(target, Path):
        return format or "csv"
    check_output(target)
    if is_image_name(target.name):  # a list on standard input may name it later
        raise InputError(f"{target} is an image's name. End it in .csv or .jsonl.")
    if chosen := format or _FORMATS.get(target.suffix.lower()):
        return chosen
    raise InputError(f"{target}: end the name in .csv or .jsonl, or give --format.")


@contextmanager
def _opened(target: Path | TextIO | None, end: int) -> Iterator[TextIO | None]:
    if not isinstance(target, Path):
        with naming(getattr(target, "name", "the output")):
            yield target
        return
    if end:
        os.truncate(target, end)
    mode: Literal["a", "w"] = "a" if end else "w"
    with naming(target), target.open(mode, encoding="utf-8", errors="surrogateescape") as file:
        yield file
