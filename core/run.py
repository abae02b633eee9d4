"""The run folder: which files it has, and how to find and open it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any, TypeVar

from pydantic import BaseModel

from modekit.core.card import Card, Hex
from modekit.core.console import log
from modekit.core.data.parquet import image_path
from modekit.core.errors import InputError
from modekit.core.files import StrPath, read_json, read_text, write_json
from modekit.core.formats import RUN_FORMAT

T = TypeVar("T")

RUNS = Path("runs")
_LAST = Path(".modekit-last-run")
_remembering = ContextVar("remembering", default=True)


class Manifest(BaseModel):
    """`run.json`. docs/formats.md has the meanings."""

    format: int = RUN_FORMAT
    modekit: str = ""
    data: str
    settings: dict[str, Any]
    code: dict[str, str | None] = {}
    mechanism: str | None = None
    skipped: dict[str, str] = {}
    inherited: dict[str, list[Any]] = {}
    adapt: dict[str, Any] | None = None


class SplitRecord(BaseModel):
    """`split.json`: the source images, and the rows that validate. Formats 1 and 2 lack `ids`."""

    classes: list[str]
    domain_names: list[str]
    files: list[str]
    labels: list[int]
    domains: list[int]
    digests: list[Hex]
    validation: list[int]
    ids: list[Hex] = []


@dataclass(frozen=True)
class Run:
    """A training run on disk. It is finished once it has a result."""

    path: Path

    MANIFEST = "run.json"
    SPLIT = "split.json"
    LINEAGE = "lineage.json"
    SITE_PREDICTIONS = "site-predictions.json"
    FEATURES = "features.npz"
    TABLE = "data.jsonl"
    METRICS = "metrics.jsonl"
    CURVES = "curves.png"
    STATE = "state.safetensors"
    WEIGHTS = "weights.safetensors"
    CARD = "card.json"
    CHECKPOINTS = "checkpoints.json"
    BOARD = "tensorboard"
    RESULT = "result.json"

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    @property
    def started(self) -> bool:
        return (self / self.MANIFEST).is_file()

    @property
    def finished(self) -> bool:
        return (self / self.RESULT).is_file()

    def read(self, name: str, kind: type[T], newest: int | None = None, **more: object) -> T:
        return read_json(self / name, kind, newest, "Restore it, or train again.", **more)

    def write(self, name: str, document: BaseModel) -> None:
        write_json(self / name, document, 2 if name == self.MANIFEST else None)

    def manifest(self) -> Manifest:
        return self.read(self.MANIFEST, Manifest, RUN_FORMAT)

    def before_adapting(self) -> Path:
        """The parent of an adapted run, if it is still there, and else this run."""
        parent = Run(Path((self.manifest().adapt or {}).get("parent") or self.path))
        return parent.path if parent.finished else self.path

    def split(self) -> SplitRecord:
        return self.read(self.SPLIT, SplitRecord)

    def card(self) -> Card:
        card = Card.parse(read_text(self / self.CARD), self.path)
        if not card.sources:
            raise InputError(f"{self / self.CARD} is damaged: it has no sources. Restore it.")
        return card

    def paths(self, files: list[str], data: StrPath | None = None) -> list[str]:
        """Where files of its split lie. `data` is the new place of its folder or table."""
        place = Path(self.manifest().data if data is None else data)
        root = place.parent if place.is_file() else place
        return [image_path(root, file) for file in files]


def recent_runs(by: str = Run.MANIFEST) -> list[Run]:
    """The runs under `runs/` that have the file `by`, the one that wrote it last first."""
    files = sorted(RUNS.glob(f"*/{by}"), key=lambda path: -path.stat().st_mtime_ns)
    return [Run(file.parent) for file in files]


def remember(run: Path) -> None:
    """Make this the run that commands in this folder take, unless they name another."""
    if not _remembering.get():
        return
    place, here = run.resolve(), Path.cwd()
    with suppress(OSError, InputError):  # the folder may be read-only
        write_json(_LAST, str(place.relative_to(here) if place.is_relative_to(here) else place))


@contextmanager
def keeping_last_run() -> Iterator[None]:
    """The runs of the block are not the user's own, and are not remembered."""
    token = _remembering.set(False)
    try:
        yield
    finally:
        _remembering.reset(token)


def last_run() -> Path:
    """The run that was last finished from this folder, wherever it lies."""
    for run in (run for run in recent_runs()[:1] if not run.finished):
        log.warning("Skipping %s, which has not finished", run.path)
    if _LAST.is_file():
        path = Path(read_json(_LAST, str, remedy="Name a run."))
        if Run(path).finished:
            return path
        if path.parent != RUNS:
            raise InputError(f"The last run finished from this folder, {path}, is gone. Name one.")
    for run in recent_runs(Run.RESULT):
        return run.path
    raise InputError("No run was finished from this folder. Name one, or run 'modekit train'.")


def open_run(path: StrPath | None = None) -> Run:
    """The finished run at `path`, or else the last one finished from this folder."""
    if path is None:
        log.info("Taking the last finished run, %s", path := last_run())
    run, remedy = Run(Path(path)), "Give a folder that 'modekit train' wrote."
    if not run.path.exists():
        raise InputError(f"{path} does not exist. {remedy}")
    if not run.started:
        raise InputError(f"{path} is not a run: it has no {Run.MANIFEST}. {remedy}")
    run.manifest()
    if not run.finished:
        raise InputError(f"The run {path} has not finished. Repeat its command with --resume.")
    return run


def run_of(model: object) -> Run | None:
    """The folder of a loaded run. An ONNX file has none."""
    run = getattr(model, "run", None)
    return run if isinstance(run, Run) else None


def source_paths(model: object, source: str, count: int) -> list[str]:
    """A sample of a loaded run's images of one source. They may be gone."""
    run = run_of(model)
    if run is None or not (run / Run.SPLIT).is_file():
        return []
    split = run.split()
    pairs = zip(split.files, split.domains, strict=True)
    files = [file for file, domain in pairs if split.domain_names[domain] == source]
    return run.paths(Random(0).sample(files, min(count, len(files))))
