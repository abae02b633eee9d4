"""Finding a run to go on with, and making sure that it is the same run."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from modekit.core.console import command_line, log
from modekit.core.errors import InputError, listing
from modekit.core.files import StrPath
from modekit.core.run import Manifest, Run, recent_runs
from modekit.train.config.compare import CODE_KEYS, require_same
from modekit.train.config.layers import merge, with_preset, without_default_recipe
from modekit.train.config.settings import Flat, Settings
from modekit.train.data.sources import Sources
from modekit.train.hardware import distributed
from modekit.train.methods.registry import resolve
from modekit.train.runs.folder import code_of, mechanism_name
from modekit.train.runs.images import differences, record_of
from modekit.train.runs.load import stored_settings
from modekit.train.styles.mechanism import StyleMechanism


def find_run(out: StrPath | None, wanted: Callable[[Manifest], bool]) -> Run | None:
    """The run at `out`, or else the newest with a `wanted` manifest, unfinished ones first."""
    if out is None:
        runs = [run for run in recent_runs() if wanted(run.manifest())]
    else:
        runs = [run for run in [Run(Path(out))] if run.started]
    if found := min(runs, key=lambda run: run.finished, default=None):
        log.info("Resuming %s", found.path)
    else:
        log.warning("There is no run to resume, so a new one starts")
    return found


def resumed_settings(run: Run, given: Flat) -> Settings:
    """The run's own settings. What is given again must agree with them, and so must its code."""
    stored = stored_settings(run)
    old = stored.flat()
    for key in CODE_KEYS:
        if ":" in (old[key] or "") and key not in given:
            raise InputError(
                f"{run.path} was trained with the {key} {old[key]}, and a run imports no code "
                f"by itself. Name the {key} again to resume it."
            )
    given = {"method": stored.method} | {key: v for key, v in given.items() if v is not None}
    given = with_preset(without_default_recipe(given), stored.method, old, [stored.backbone])
    require_same(run.path, {"method": stored.method}, given)
    # What the sources have settled stays so, and so does all that it has changed.
    settled = {key for key, value in given.items() if value == "auto" and key != "device"}
    if stored.augment.keep_colour:
        settled |= {"augment.jitter", "augment.hue", "augment.grey", "keep"}
    kept = {"orientation": "augment.flip", "size": "augment.crop"}
    settled |= {kept[each] for each in stored.options.get("keep", ()) if each in kept}
    settings = resolve(merge(old, {key: v for key, v in given.items() if key not in settled}))
    require_same(run.path, old, settings.flat())
    before = run.manifest().code
    if changed := [
        name for name, digest in code_of(settings).items() if digest != before.get(name)
    ]:
        raise InputError(
            f"Cannot resume {run.path}, as the file of {listing(changed)} has changed. "
            "Restore it, or start a new run."
        )
    return settings


def check_same_mechanism(run: Run, mechanism: StyleMechanism | None) -> None:
    if (before := run.manifest().mechanism) != mechanism_name(mechanism):
        raise InputError(
            f"Cannot resume {run.path} with another mechanism: it was {before or 'built in'}."
        )


def with_stored_split(run: Run, sources: Sources) -> Sources:
    """The images must be the same. A run keeps the split that it began with."""
    if changes := differences(stored := run.split(), record_of(sources)):
        raise InputError(
            f"Cannot resume {run.path}, as the sources' images have changed: {listing(changes)}. "
            "Restore them, or start a new run."
        )
    training = np.delete(np.arange(len(stored.files)), stored.validation)
    return replace(sources, training=training, validation=np.array(stored.validation))


def resume_command(run: Run, data: object, settings: Settings) -> str:
    words = ["modekit", "train", data, "--out", run.path, "--resume"]
    if distributed.world_size() > 1:
        processes = os.environ.get("LOCAL_WORLD_SIZE", "1")
        words[:1] = ["torchrun", "--nproc-per-node", processes, "-m", "modekit.cli"]
    if ":" in settings.method:
        words += ["--method", settings.method]
    if ":" in (settings.mechanism or ""):
        words += ["--set", f"mechanism={settings.mechanism}"]
    return command_line(words)
