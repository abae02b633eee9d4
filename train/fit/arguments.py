"""`train`: from what the user gave to typed settings, and on to a run."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from modekit.core.console import log
from modekit.core.errors import InputError, listing
from modekit.core.files import StrPath
from modekit.core.images import Fit
from modekit.train.config.layers import PAPERS_METHOD, gather, merge
from modekit.train.config.settings import Flat, Selection, Settings
from modekit.train.data.domains import choose_domains, index_for
from modekit.train.engine.method import Method
from modekit.train.fit.defaults import with_recipe
from modekit.train.fit.parent import inherited_method, inherited_settings
from modekit.train.fit.result import TrainResult
from modekit.train.fit.run import fit_run
from modekit.train.hardware.seeds import forked_rng
from modekit.train.methods.registry import (
    OTHER_METHODS,
    build_method,
    choose_mechanism,
    is_probe,
    resolve,
)
from modekit.train.runs.resume import resumed_settings, run_to_resume
from modekit.train.styles.mechanism import StyleMechanism

_OF_THE_LOOP = (
    "epochs",
    "steps",
    "batch_",
    "optimizer.",
    "augment.",
    "swad.",
    "select_by",
    "tensorboard",
)


def train(
    data: StrPath,
    *,
    target: str | None = None,
    sources: str | Sequence[str] | None = None,
    method: str | type[Method] | None = None,
    out: StrPath | None = None,
    backbone: str | None = None,
    size: int | str | tuple[int, int] | None = None,
    fit: Fit | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    seed: int | None = None,
    select_by: Selection | None = None,
    swad: bool | None = None,
    device: str | None = None,
    init: StrPath | None = None,
    teacher: StrPath | None = None,
    preset: str | None = None,
    config: StrPath | None = None,
    settings: Mapping[str, object] | None = None,
    resume: bool = False,
    mechanism: StyleMechanism | None = None,
) -> TrainResult:
    """Train on the domains in `data`, except `target`, which is scored once at the end.

    The keywords from `target` to `teacher`, but for `out`, are settings, with the meanings and the
    defaults of docs/training.md. Later wins: `preset`, `config`, those keywords, `settings`.

    Args:
        data: A folder of images, or a CSV table.
        method: A name from `list_methods`, `FILE.py:Class`, or a subclass of `Method`.
        out: A new or empty folder for the run. By default one under `runs/`.
        init: A run to start from, whose method and settings become the defaults.
        teacher: A run or an ONNX file, whose answers MODE learns beside the labels.
        preset: A recipe, such as `best` or `pacs`.
        config: A TOML file of settings.
        settings: Any setting or option of the method, by the keys of `--set`.
        resume: Go on with the run at `out`, or with the newest on this data.
        mechanism: Replaces MODE's own style mechanism.

    Returns:
        The run's folder, and the accuracies of the checkpoint that it kept.

    Raises:
        InputError: A setting or the data is wrong, or differs from that of the run to resume.
        ModekitError: Training diverged, ran out of memory or was interrupted.
    """
    if method is not None and not isinstance(method, str):
        method = OTHER_METHODS.name_for(method)
    flags = {
        **{"target": target, "sources": sources, "method": method, "backbone": backbone},
        **{"size": size, "fit": fit, "epochs": epochs, "steps": steps, "batch_size": batch_size},
        **{"lr": lr, "seed": seed, "select_by": select_by, "device": device, "init": init},
        **{"swad": swad, "teacher": teacher},
    }
    named = {key: value for key, value in flags.items() if value is not None}
    given = gather(preset, config, named, settings or {})
    if resume and (earlier := run_to_resume(out, data)):
        return fit_run(data, resumed_settings(earlier, given), earlier, mechanism)
    chosen = _new_settings(given, data, mechanism)
    if is_probe(chosen) and (unused := [key for key in given if key.startswith(_OF_THE_LOOP)]):
        log.warning("A probe takes no steps, so it has no use for %s", listing(unused))
    return fit_run(data, chosen, out, mechanism)


def _new_settings(given: Flat, data: StrPath, mechanism: StyleMechanism | None) -> Settings:
    """A parent's method is taken over only if it goes with the data and all else that is given."""
    inherited = inherited_settings(given)
    if inherited and (method := inherited_method(given)):
        with suppress(InputError), forked_rng():
            settings = resolve(merge(inherited, method, given))
            sources = choose_domains(index_for(settings, data), settings).sources
            counts = len(sources.classes), len(sources.domain_names), len(sources)
            build_method(settings, *counts, mechanism=choose_mechanism(settings, mechanism))
            return settings
    implied = {"method": PAPERS_METHOD} if mechanism is not None else {}
    return resolve(with_recipe(merge(inherited, implied, given)))
