"""From labelled domains and typed settings to a finished run."""

from pathlib import Path
from typing import cast

import torch

from modekit.core.console import log
from modekit.core.files import StrPath
from modekit.core.run import Run
from modekit.train.config.settings import Settings
from modekit.train.data.batches import Batches
from modekit.train.data.domains import read_sources
from modekit.train.data.sources import Sources
from modekit.train.engine.board import require_tensorboard
from modekit.train.engine.interrupt import interruptible
from modekit.train.engine.loop import Loop
from modekit.train.engine.method import updater_for, use_bfloat16
from modekit.train.engine.training import Training
from modekit.train.engine.validation import Validation
from modekit.train.fit import defaults, summary
from modekit.train.fit.checkpoint_scores import CheckpointScores, Scored
from modekit.train.fit.finish import finish
from modekit.train.fit.parent import build_from_parent, open_parent, say_what_differs
from modekit.train.fit.probe import fit_probe_run
from modekit.train.fit.result import TrainResult, stored_result
from modekit.train.fit.teaching import training_examples
from modekit.train.hardware import distributed
from modekit.train.hardware.devices import (
    choose_device,
    memory_advice,
    tuned_convolutions,
    uses_bfloat16,
)
from modekit.train.hardware.seeds import forked_rng
from modekit.train.methods.registry import choose_mechanism, is_probe
from modekit.train.runs import folder, resume
from modekit.train.styles.mechanism import StyleMechanism


def fit_run(
    data: StrPath,
    settings: Settings,
    out: Run | StrPath | None,
    mechanism: StyleMechanism | None = None,
    scored: Scored | None = None,
) -> TrainResult:
    """`out` is a run to go on with, or the place for a new one.

    `scored` names the further checkpoints to score on the target, for a sweep.
    """
    if isinstance(out, Run):
        resume.check_same_code(out, settings)
        if out.finished:
            log.info("It has already finished")
            return stored_result(out)
    elif out is not None:
        folder.refuse_if_taken(Path(out))
    if settings.tensorboard:
        require_tensorboard()
    device = choose_device(settings.device)
    with memory_advice(), forked_rng(), distributed.joined(device):
        mechanism = choose_mechanism(settings, mechanism)
        if isinstance(out, Run):
            resume.check_same_mechanism(out, mechanism)
        settings = defaults.with_blueprint(defaults.with_size(settings, device))
        if is_probe(settings):
            return fit_probe_run(data, settings, device, out, scored is not None)
        return _fit(data, settings, device, out, mechanism, scored)


def _fit(
    data: StrPath,
    settings: Settings,
    device: torch.device,
    out: Run | StrPath | None,
    mechanism: StyleMechanism | None,
    scored: Scored | None,
) -> TrainResult:
    domains, sources = read_sources(data, settings)
    earlier = out if isinstance(out, Run) else None
    fresh = not (earlier and (earlier / Run.STATE).exists())
    training = _prepare(settings, sources, device, mechanism, fresh)
    summary.warn_of_empty_statistics(training)

    with folder.claimed(out.path if isinstance(out, Run) else out, settings.method) as run:
        if earlier and run.finished:  # by another process, while this one read the images
            return stored_result(run)
        if distributed.is_main_process():
            resume.begin_or_check(run, bool(earlier), training.settings, data, sources, mechanism)
        summary.summarise(training, run.path)
        scores = None
        if scored and domains.target is not None:
            scores = CheckpointScores(run, training, sources, domains.target, scored)
        with interruptible(resume.resume_command(run, data, settings)):
            loop, result = Loop(training, run, scores.watch if scores else None), None
            with tuned_convolutions():
                progress = loop.train()
            if distributed.is_main_process():
                result = finish(
                    run, training, progress, sources, domains.target, scores, loop.first_step
                )
            return cast(TrainResult, distributed.all_gather(result)[0])


def _prepare(
    settings: Settings,
    sources: Sources,
    device: torch.device,
    mechanism: StyleMechanism | None,
    fresh: bool,
) -> Training:
    """Build all that the loop needs, and settle the settings that depend on it."""
    examples, teacher = training_examples(settings, sources, device)
    batches = Batches(examples, settings, device)
    epochs, steps = defaults.choose_length(settings, batches.steps_per_epoch, device)
    settings = settings.model_copy(update={"epochs": epochs})
    parent = open_parent(settings.init, sources) if fresh and settings.init else None
    method = build_from_parent(settings, sources, fresh, mechanism, parent).to(device)
    use_bfloat16(method, uses_bfloat16(settings.precision, device))
    optimizer = defaults.choose_optimizer(settings, method.classifier.backbone)
    settings = settings.model_copy(update={"optimizer": optimizer})
    if fresh and settings.init:
        say_what_differs(settings.init, settings)
    validation = Validation(sources.examples(sources.validation), batches.size, device)
    # A parent that lacks a class could win by never predicting a rare one.
    competes = parent is not None and not parent.new_classes()
    updater = updater_for(method, settings)
    return Training(settings, method, updater, batches, validation, steps, competes, teacher)
