"""The run folder: which files it has, and how to find and open it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modekit.core.card import Card
from modekit.core.console import log
from modekit.core.errors import InputError
from modekit.core.files import StrPath, read_text
from modekit.core.formats import RUN_FORMAT, check_format

RUNS = Path("runs")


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
            return json.loads(read_text(self / name))
        except json.JSONDecodeError as error:
            raise InputError(f"{self / name} is damaged: {error}.") from error

    def manifest(self) -> dict[str, Any]:
        manifest = self.read(self.MANIFEST)
        if not isinstance(manifest, dict) or not {"format", "settings"} <= manifest.keys():
            raise InputError(f"{self.path} is not a run: modekit did not write its run.json.")
        check_format(manifest["format"], RUN_FORMAT, self.path)
        return manifest

    def card(self) -> Card:
        return Card.parse(read_text(self / self.CARD), self.path)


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
