"""A run of `--method probe`, which takes no steps: its head is solved for, on cached features."""

import time
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from modekit.core.console import log
from modekit.core.data.dataset import DomainDataset
from modekit.core.errors import InputError
from modekit.core.files import StrPath
from modekit.core.predictions import Predictions
from modekit.core.run import Run
from modekit.core.scores import Integers, group_accuracies
from modekit.train.config.settings import Settings
from modekit.train.data.domains import read_sources
from modekit.train.data.sampler import balancing_weights
from modekit.train.data.sources import Sources
from modekit.train.data.split import warn_if_chance
from modekit.train.engine.interrupt import interruptible
from modekit.train.engine.method import Method
from modekit.train.engine.validation import fit_temperature
from modekit.train.fit.card import full_card
from modekit.train.fit.checkpoint_scores import checkpoint, write_checkpoints
from modekit.train.fit.parent import build_from_parent, open_parent
from modekit.train.fit.result import TrainResult, interval_of, store_result, stored_result
from modekit.train.fit.target_score import try_to_score
from modekit.train.hardware import distributed
from modekit.train.models.backbones import first_weights
from modekit.train.models.classifier import Parent
from modekit.train.probe.features import CachedModel
from modekit.train.probe.fit import fit_probe
from modekit.train.probe.folds import sample_rows
from modekit.train.probe.members import Member, members_of
from modekit.train.runs import folder, resume
from modekit.train.runs.description import Description
from modekit.train.runs.save import write_model


def fit_probe_run(
    data: StrPath,
    settings: Settings,
    device: torch.device,
    out: Run | StrPath | None,
    for_sweep: bool,
) -> TrainResult:
    """A run that stopped starts again, and finds its features in the cache."""
    if distributed.launched():
        raise InputError("A probe runs in one process. Start it without torchrun.")
    domains, sources = read_sources(data, settings, keep_pixels=False)
    parent = open_parent(settings.init, sources) if settings.init else None
    method = build_from_parent(settings, sources, True, None, parent).to(device).eval()
    members = members_of(method.classifier, settings, sources.dataset.classes, parent)
    with folder.claimed(out.path if isinstance(out, Run) else out, settings.method) as run:
        if isinstance(out, Run) and run.finished:
            return stored_result(run)
        resume.begin_or_check(run, isinstance(out, Run), settings, data, sources, None)
        start = first_weights(settings) or "scratch"
        log.info("Method: probe on %s, from %s", settings.backbone, start)
        log.info("Size: %dx%d (%s), on %s", *sources.frame.size, settings.fit, device)
        log.info("Run: %s", run.path)
        with interruptible(resume.resume_command(run, data, settings)):
            used = _within_limit(sources, settings)
            return _fit(run, settings, method, members, used, parent, domains.target, for_sweep)


def _within_limit(sources: Sources, settings: Settings) -> Sources:
    if not (most := settings.options["most_images"]):
        return sources
    validating = max(1, round(most * settings.data.validation))
    training = sample_rows(sources, sources.training, most - validating)
    validation = sample_rows(sources, sources.validation, validating)
    log.info("Using %d of the %d images", len(training) + len(validation), len(sources.dataset))
    return replace(sources, training=training, validation=validation)


def _fit(
    run: Run,
    settings: Settings,
    method: Method,
    members: list[Member],
    sources: Sources,
    parent: Parent | None,
    target: DomainDataset | None,
    for_sweep: bool,
) -> TrainResult:
    began, head, dataset = time.perf_counter(), method.classifier.head, sources.dataset
    rows = np.union1d(sources.training, sources.validation)
    probe = fit_probe(members, sources, rows, settings)
    seconds = time.perf_counter() - began

    @torch.no_grad()
    def logits(some: Integers) -> Tensor:
        features = torch.from_numpy(probe.features[np.searchsorted(rows, some)])
        return F.linear(features, head.weight.cpu(), head.bias.cpu())

    def validate(temperature: float = 1) -> Predictions:
        probabilities = (logits(sources.validation) / temperature).softmax(dim=1).numpy()
        return Predictions.of(probabilities, *sources.columns(sources.validation))

    inherited = {name: value.clone() for name, value in head.state_dict().items()}
    to_beat = validate().accuracy if parent and not parent.new_classes() else 0
    solved = torch.from_numpy(probe.head)
    head.load_state_dict({"weight": solved[:-1].T, "bias": solved[-1]})
    temperature, kept_step = probe.temperature, int(validate().accuracy >= to_beat)
    labels, domains = sources.columns(sources.training)
    if not kept_step:
        log.warning("The head validated worse than the parent's, so the run keeps that")
        head.load_state_dict(inherited)
        right = torch.from_numpy(dataset.labels[sources.validation])
        temperature = fit_temperature(logits(sources.validation), right)

    validation = validate(temperature)
    warn_if_chance(validation)
    shares = np.bincount(domains, balancing_weights(labels, domains, settings.data.balance))
    card = full_card(settings, sources, shares, temperature, validation)
    card = write_model(run, method.state_dict(), Description(), card)
    model = CachedModel(card, [member.cache for member in members], head)
    score = None if target is None else try_to_score(model, target, sources.digests, settings.seed)
    if for_sweep and score:
        by_source = float(group_accuracies(validation.correct, validation.domains).mean())
        kept = checkpoint(kept_step, by_source, score.reported, score.oracle)
        write_checkpoints(run, [kept], seconds, method.classifier.device)
    result = TrainResult(
        run=run.path,
        validation_accuracy=validation.accuracy,
        target_accuracy=None if score is None else score.whole,
        final_loss=F.cross_entropy(logits(sources.training), torch.from_numpy(labels)).item(),
        seconds_per_step=seconds,
        resumed_from_step=0,
        steps=1,
        kept_step=kept_step,
        held_out_accuracy=probe.held_out_accuracy,
        validation_interval=interval_of(validation.accuracy, len(validation), "validation"),
        target_interval=interval_of(score.whole, score.images, "target") if score else None,
    )
    store_result(run, result)
    return result
