"""The run folder: which files it has, and how to find and open it."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from random import Random
from types import NoneType
from typing import Any, ClassVar

from modekit.core.card import Card
from modekit.core.console import log
from modekit.core.data.parquet import image_path
from modekit.core.errors import InputError, listing
from modekit.core.files import StrPath, read_text
from modekit.core.formats import RUN_FORMAT, check_format

_Kind = type | tuple[type, ...]

RUNS = Path("runs")
_SPLIT_LISTS = ("classes", "domain_names", "files", "labels", "domains", "digests", "validation")
_RESULT_FIGURES = ("final_loss", "seconds_per_step", "steps", "kept_step")


@dataclass(frozen=True)
class Run:
    """A training run on disk. It is finished once it has a result."""

    path: Path

    MANIFEST = "run.json"
    SPLIT = "split.json"
    METRICS = "metrics.jsonl"
    CURVES = "curves.png"
    STATE = "state.safetensors"
    WEIGHTS = "weights.safetensors"
    CARD = "card.json"
    CHECKPOINTS = "checkpoints.json"
    BOARD = "tensorboard"
    RESULT = "result.json"

    _FIELDS: ClassVar[dict[str, dict[str, _Kind]]] = {
        MANIFEST: {"format": int},
        SPLIT: dict.fromkeys(_SPLIT_LISTS, list),
        CHECKPOINTS: {"checkpoints": list, "seconds": Real, "hardware": str},
        # An adaptation without the sources has a null validation accuracy.
        RESULT: {"validation_accuracy": (Real, NoneType), **dict.fromkeys(_RESULT_FIGURES, Real)},
    }

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    @property
    def started(self) -> bool:
        return (self / self.MANIFEST).is_file()

    @property
    def finished(self) -> bool:
        return (self / self.RESULT).is_file()

    def read(self, name: str) -> Any:
        try:
            document = json.loads(read_text(self / name))
        except json.JSONDecodeError as error:
            raise InputError(f"{self / name} is damaged: {error}.") from error
        self._require(name, document, self._FIELDS.get(name, {}))
        return document

    def _require(self, name: str, document: object, fields: dict[str, _Kind]) -> None:
        found = document if isinstance(document, dict) else {}
        if lacking := [
            key for key, kind in fields.items() if not isinstance(found.get(key, ...), kind)
        ]:
            raise InputError(
                f"{self / name} is damaged, or modekit did not write it: it lacks "
                f"{listing(lacking)}. Restore it, or train again."
            )

    def manifest(self) -> dict[str, Any]:
        manifest = self.read(self.MANIFEST)
        check_format(manifest["format"], RUN_FORMAT, self.path)
        self._require(self.MANIFEST, manifest, {"settings": dict, "data": str})
        return manifest

    def card(self) -> Card:
        card = Card.parse(read_text(self / self.CARD), self.path)
        if not card.sources:
            raise InputError(f"{self / self.CARD} is damaged: it has no sources. Restore it.")
        return card


def recent_runs() -> list[Run]:
    """The runs under `runs/`, the one started last first."""
    manifests = sorted(RUNS.glob(f"*/{Run.MANIFEST}"), key=lambda path: -path.stat().st_mtime_ns)
    return [Run(manifest.parent) for manifest in manifests]


def open_run(path: StrPath | None = None) -> Run:
    """The finished run at `path`, or else the newest one under `runs/`."""
    if path is None:
        return _newest()
    run = Run(Path(path))
    if not run.path.exists():
        raise InputError(f"{path} does not exist. Give a folder that 'modekit train' wrote.")
    if not run.started:
        raise InputError(
            f"{path} is not a run: it has no {Run.MANIFEST}. "
            "Give a folder that 'modekit train' wrote."
        )
    run.manifest()
    if not run.finished:
        raise InputError(f"The run {path} has not finished. Repeat its command with --resume.")
    return run


def _newest() -> Run:
    for run in recent_runs():
        if run.finished:
            log.info("Taking the newest run, %s", run.path)
            return open_run(run.path)
        log.warning("Passing over %s, which has not finished", run.path)
    raise InputError(f"No finished run under {RUNS}/. Name one, or make one with 'modekit train'.")


def run_of(model: object) -> Run | None:
    """The folder of a loaded run. An ONNX file has none."""
    run = getattr(model, "run", None)
    return run if isinstance(run, Run) else None


def source_digests(model: object) -> set[int]:
    """Of the images that a loaded run was trained or validated on. An ONNX file cannot tell."""
    return {int(text, 16) for text in _split_of(run_of(model)).get("digests", ())}


def source_paths(model: object, source: str, count: int) -> list[str]:
    """A sample of a loaded run's images of one source. They may be gone."""
    run = run_of(model)
    if run is None or not (split := _split_of(run)):
        return []
    pairs = zip(split["files"], split["domains"], strict=True)
    files = [file for file, domain in pairs if split["domain_names"][domain] == source]
    sample = Random(0).sample(files, min(count, len(files)))
    return recorded_paths(Path(run.manifest()["data"]), sample)


def recorded_paths(data: Path, files: Iterable[str]) -> list[str]:
    """Where the files of a run's split lie, if its data set, a folder or a table, is at `data`."""
    root = data.parent if data.is_file() else data
    return [image_path(root, file) for file in files]


def _split_of(run: Run | None) -> dict[str, list[Any]]:
    return run.read(Run.SPLIT) if run and (run / Run.SPLIT).is_file() else {}
