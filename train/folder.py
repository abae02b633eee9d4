"""Claiming a run folder, and making sure that a resumed run is the same run."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from modekit.core.card import FORMAT
from modekit.core.console import log
from modekit.core.errors import InputError, listing
from modekit.core.files import StrPath, remove_partials, require_empty, write_json
from modekit.core.run import RUNS, Run, recent_runs
from modekit.train.configure import Flat, merge, resolve
from modekit.train.data.record import Record, differences
from modekit.train.load import stored_settings
from modekit.train.settings import Settings

_MAY_CHANGE = ("device", "data.cache")


def refuse_if_taken(out: Path) -> None:
    if Run(out).started:
        raise InputError(
            f"{out} already holds a run, which is never overwritten. "
            "Give another --out, or add --resume to go on with it."
        )
    require_empty(out)


def run_to_resume(out: StrPath | None, data: StrPath) -> Run | None:
    """The run at `out`. Without one, the newest on this data, an unfinished one before others."""
    if out is not None:
        runs = [run for run in [Run(Path(out))] if run.started]
    else:
        runs = [run for run in recent_runs() if run.manifest()["data"] == str(Path(data).resolve())]
        runs.sort(key=lambda run: run.finished)
    if not runs:
        log.warning("There is no run to resume, so a new one starts")
        return None
    log.info("Taking up %s", runs[0].path)
    return runs[0]


def resumed_settings(run: Run, given: Flat) -> Settings:
    """The run's own settings. Whatever is given again must agree with them."""
    stored = stored_settings(run)
    old = stored.flat()
    same_method = str(given.get("method", stored.method)).lower() == stored.method
    settings = resolve(merge(old, given) if same_method else given)
    new = settings.flat()
    changes = [
        f"{key} was {old[key]}, and is now {new[key]}"
        for key in (old if same_method else ["method"])
        if key not in _MAY_CHANGE and old[key] != new[key]
    ]
    if changes:
        raise InputError(
            f"Cannot resume {run.path} with other settings: {'; '.join(changes)}. "
            "Leave them out, or start a new run."
        )
    return settings


@contextmanager
def claimed(out: StrPath | None, method: str) -> Iterator[Run]:
    """A run folder that no other process writes while the block lasts."""
    try:
        path = _new_folder(method) if out is None else Path(out)
        path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path / ".lock", timeout=0)
        held = lock.acquire()
    except Timeout as error:
        raise InputError(f"Another process is writing the run {out}.") from error
    except OSError as error:
        raise InputError(f"Cannot write a run to {out or RUNS}: {error.strerror}.") from error
    with held:
        remove_partials(path)
        yield Run(path)


def _new_folder(method: str) -> Path:
    RUNS.mkdir(exist_ok=True)
    while True:
        path = RUNS / f"{time.strftime('%Y%m%d-%H%M%S')}-{method}"
        with suppress(FileExistsError):
            path.mkdir()
            return path
        time.sleep(0.2)


def begin(run: Run, settings: Settings, data: StrPath, record: Record, **notes: Any) -> None:
    refuse_if_taken(run.path)  # again, now that the lock is held
    manifest = {
        "format": FORMAT,
        "modekit": version("modekit"),
        "data": str(Path(data).resolve()),
        "settings": settings.model_dump(mode="json"),
        **notes,
    }
    write_json(run / Run.MANIFEST, manifest)
    write_json(run / Run.SPLIT, record, indent=None)


def check_same_data(run: Run, record: Record) -> None:
    if not (run / Run.SPLIT).exists():  # killed before its first step
        write_json(run / Run.SPLIT, record, indent=None)
    elif changes := differences(run.read(Run.SPLIT), record):
        raise InputError(
            f"Cannot resume {run.path}, as the sources' images have changed: {listing(changes)}. "
            "Restore them, or start a new run."
        )
