"""Finding a run to go on with, and making sure that it is the same run."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from modekit.core.console import command_line, log
from modekit.core.errors import InputError, listing
from modekit.core.files import StrPath, write_json
from modekit.core.run import Run, recent_runs
from modekit.train.config.compare import CODE_KEYS, changed_settings
from modekit.train.config.layers import merge
from modekit.train.config.plugins import short_name
from modekit.train.config.settings import Flat, Settings
from modekit.train.data.sources import Sources
from modekit.train.hardware import distributed
from modekit.train.methods.registry import resolve
from modekit.train.runs.folder import begin, code_of, mechanism_name
from modekit.train.runs.images import SplitRecord, differences, record_of
from modekit.train.runs.load import stored_settings
from modekit.train.styles.mechanism import StyleMechanism


def find_run(out: StrPath | None, wanted: Callable[[dict[str, Any]], bool]) -> Run | None:
    """The run at `out`, or else the newest with a `wanted` manifest, unfinished ones first."""
    if out is None:
        runs = [run for run in recent_runs() if wanted(run.manifest())]
    else:
        runs = [run for run in [Run(Path(out))] if run.started]
    if not runs:
        log.warning("There is no run to resume, so a new one starts")
    return min(runs, key=lambda run: run.finished, default=None)


def run_to_resume(out: StrPath | None, data: StrPath) -> Run | None:
    place = str(Path(data).resolve())
    if run := find_run(out, lambda manifest: manifest["data"] == place and "adapt" not in manifest):
        if "adapt" in run.manifest():
            raise InputError(f"{run.path} is an adaptation. Resume it with 'modekit adapt'.")
        log.info("Resuming %s", run.path)
    return run


def resumed_settings(run: Run, given: Flat) -> Settings:
    """The run's own settings. Whatever is given again must agree with them."""
    stored = stored_settings(run)
    old = stored.flat()
    for key in CODE_KEYS:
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


def check_same_code(run: Run, settings: Settings) -> None:
    before = run.manifest().get("code", {})
    if changed := [
        name for name, digest in code_of(settings).items() if digest != before.get(name)
    ]:
        raise InputError(
            f"Cannot resume {run.path}, as the file of {listing(changed)} has changed. "
            "Restore it, or start a new run."
        )


def check_same_mechanism(run: Run, mechanism: StyleMechanism | None) -> None:
    if (before := run.manifest().get("mechanism")) != mechanism_name(mechanism):
        raise InputError(
            f"Cannot resume {run.path} with another mechanism: it was {before or 'built in'}."
        )


def begin_or_check(
    run: Run,
    resuming: bool,
    settings: Settings,
    data: StrPath,
    sources: Sources,
    mechanism: StyleMechanism | None,
) -> None:
    if resuming:
        _check_same_data(run, record_of(sources))
    else:
        begin(run, settings, data, sources, mechanism)


def _check_same_data(run: Run, record: SplitRecord) -> None:
    if not (run / Run.SPLIT).exists():  # killed before its first step
        write_json(run / Run.SPLIT, record, indent=None)
    elif changes := differences(run.read(Run.SPLIT), record):
        raise InputError(
            f"Cannot resume {run.path}, as the sources' images have changed: {listing(changes)}. "
            "Restore them, or start a new run."
        )


def resume_command(run: Run, data: StrPath, settings: Settings) -> str:
    words = ["modekit", "train", str(data), "--out", str(run.path), "--resume"]
    if distributed.world_size() > 1:
        processes = os.environ.get("LOCAL_WORLD_SIZE", "1")
        words[:1] = ["torchrun", "--nproc-per-node", processes, "-m", "modekit.cli"]
    if ":" in settings.method:
        words += ["--method", settings.method]
    if ":" in (settings.mechanism or ""):
        words += ["--set", f"mechanism={settings.mechanism}"]
    return command_line(words)
