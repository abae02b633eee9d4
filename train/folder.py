"""Claiming a run folder, and making sure that a resumed run is the same run."""

import os
import shlex
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

from filelock import FileLock, Timeout

from modekit.core.console import log
from modekit.core.errors import InputError, listing
from modekit.core.files import StrPath, remove_partials, require_empty, write_json
from modekit.core.formats import RUN_FORMAT
from modekit.core.run import RUNS, Run, recent_runs
from modekit.train import distributed
from modekit.train.configure import Flat, merge, resolve
from modekit.train.data.record import Record, differences
from modekit.train.load import stored_settings
from modekit.train.methods import METHODS, OTHER_MECHANISMS, find_method
from modekit.train.plugins import fingerprint, short_name
from modekit.train.settings import Settings

_MAY_CHANGE = ("device", "data.cache", "tensorboard")
_CODE = ("method", "mechanism")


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


def changed_settings(old: Flat, new: Flat) -> list[str]:
    """In words, how the settings that both have differ, where that would change the result."""
    old, new = ({**s, **{k: short_name(s[k]) for k in _CODE if s.get(k)}} for s in (old, new))
    return [
        f"{key} was {old[key]}, and is now {new[key]}"
        for key in old
        if key in new and key not in _MAY_CHANGE and old[key] != new[key]
    ]


def code_of(settings: Settings) -> dict[str, str | None]:
    """A digest of each file from outside the project that the run's training calls."""
    classes: dict[str, type] = {}
    if settings.method not in METHODS:
        classes[settings.method] = find_method(settings.method)
    if settings.mechanism:
        classes[settings.mechanism] = OTHER_MECHANISMS.find(settings.mechanism)
    return {short_name(name): fingerprint(plugin) for name, plugin in classes.items()}


def check_same_code(run: Run, settings: Settings) -> None:
    before = run.manifest().get("code", {})
    if changed := [
        name for name, digest in code_of(settings).items() if digest != before.get(name)
    ]:
        raise InputError(
            f"Cannot resume {run.path}, as the file of {listing(changed)} has changed. "
            "Restore it, or start a new run."
        )


def resumed_settings(run: Run, given: Flat) -> Settings:
    """The run's own settings. Whatever is given again must agree with them."""
    stored = stored_settings(run)
    old = stored.flat()
    for key in _CODE:
        if ":" in (old[key] or "") and key not in given:
            raise InputError(
                f"{run.path} was trained with the {key} {old[key]}, and a run brings in no code "
                f"by itself. Name the {key} again to resume it."
            )
    same_method = short_name(str(given.get("method", stored.method))) == short_name(stored.method)
    settings = resolve(merge(old, given) if same_method else given)
    changes = changed_settings(old if same_method else {"method": stored.method}, settings.flat())
    if changes:
        raise InputError(
            f"Cannot resume {run.path} with other settings: {'; '.join(changes)}. "
            "Leave them out, or start a new run."
        )
    return settings


@contextmanager
def claimed(out: StrPath | None, method: str) -> Iterator[Run]:
    """A run folder that only the leading process writes while the block lasts."""
    distributed.everyones(None)  # all have looked at the folder as it was
    with ExitStack() as stack:
        run = stack.enter_context(_locked(out, method)) if distributed.leads() else None
        yield cast(Run, distributed.everyones(run)[0])


def resume_command(run: Run, data: StrPath, settings: Settings) -> str:
    words = ["modekit", "train", str(data), "--out", str(run.path), "--resume"]
    if distributed.size() > 1:
        processes = os.environ.get("LOCAL_WORLD_SIZE", "1")
        words[:1] = ["torchrun", "--nproc-per-node", processes, "-m", "modekit.cli"]
    if ":" in settings.method:
        words += ["--method", settings.method]
    if ":" in (settings.mechanism or ""):
        words += ["--set", f"mechanism={settings.mechanism}"]
    return shlex.join(words)


@contextmanager
def _locked(out: StrPath | None, method: str) -> Iterator[Run]:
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
        path = RUNS / f"{time.strftime('%Y%m%d-%H%M%S')}-{method.rpartition(':')[2].lower()}"
        with suppress(FileExistsError):
            path.mkdir()
            return path
        time.sleep(0.2)


def begin(run: Run, settings: Settings, data: StrPath, record: Record, **notes: Any) -> None:
    refuse_if_taken(run.path)  # again, now that the lock is held
    manifest = {
        "format": RUN_FORMAT,
        "modekit": version("modekit"),
        "data": str(Path(data).resolve()),
        "settings": settings.model_dump(mode="json"),
        "code": code_of(settings),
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
