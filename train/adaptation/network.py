"""Adapting a network, by fine-tuning it."""

from copy import deepcopy
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from modekit.core.console import log
from modekit.core.run import Run
from modekit.core.scores import Integers
from modekit.train.adaptation.job import Adapted, Job
from modekit.train.adaptation.method import Adaptation
from modekit.train.data.batches import Batches
from modekit.train.data.examples import TEACHER, Examples, RowSource
from modekit.train.engine.loop import Loop
from modekit.train.engine.method import Setup, updater_for, use_bfloat16
from modekit.train.engine.training import Training
from modekit.train.engine.validation import Validation, fit_temperature
from modekit.train.fit.restyled import with_restyled
from modekit.train.hardware import seeds
from modekit.train.hardware.devices import tuned_convolutions, uses_bfloat16
from modekit.train.models.classifier import Classifier, Parent
from modekit.train.runs.curves import save_curves
from modekit.train.runs.load import TrainedModel

_SOURCES, _SITE = 0, 1


@dataclass(frozen=True)
class _Stacked:
    """The site's rows, and from `count` on the sources'."""

    site: RowSource
    sources: RowSource
    count: int

    def __getitem__(self, rows: Integers) -> NDArray[Any]:
        own = rows < self.count
        parts = np.concatenate([self.site[rows[own]], self.sources[rows[~own] - self.count]])
        return parts[np.argsort(np.argsort(~own, kind="stable"))]


def adapt_network(job: Job) -> Adapted:
    settings, sources, card, device = job.settings, job.sources, job.parent.card, job.parent.device
    assert settings.steps
    method, examples = _build(job).to(device), _examples(job)
    use_bfloat16(method, uses_bfloat16(settings.precision, device))
    size = max(4, min(settings.batch_size, len(examples)) // 2 * 2)
    halves = {"batch_size": size, "data": settings.data.model_copy(update={"balance": "domains"})}
    batches = Batches(examples, settings.model_copy(update=halves), device)
    empty = examples.rows[:0]
    none = Examples(empty, empty, empty, examples.inputs)
    validation = Validation(sources.examples(sources.validation) if sources else none, size, device)
    log.info("Length: %d steps of %d images, at %g", settings.steps, size, settings.optimizer.lr)
    updater = updater_for(method, settings)
    loop = Loop(Training(settings, method, updater, batches, validation, settings.steps), job.run)
    with tuned_convolutions():
        progress = loop.train()
    use_bfloat16(method.eval(), False)
    _blend_with_parent(method.classifier, job)
    if sources:
        temperature = fit_temperature(validation.logits(method.classifier), validation.labels)
        card = card.model_copy(update={"temperature": temperature})
        card = with_restyled(card, method.classifier, validation.shuffled())
        save_curves(progress, job.run / Run.CURVES)
    return Adapted(
        method,
        TrainedModel(card, job.run, settings, method),
        final_loss=progress.series["loss"][-1],
        seconds_per_step=median(progress.series["seconds"]),
        steps=progress.step,
        resumed_from_step=loop.first_step,
    )


@torch.no_grad()
def _blend_with_parent(classifier: Classifier, job: Job) -> None:
    """Without a teacher the answers can drift unseen, so the weights go only part of the way."""
    share = job.options.parent_weight * (1 - job.teacher_weight)
    parent = job.parent.method.classifier.state_dict()
    for name, tensor in classifier.state_dict().items():
        if tensor.is_floating_point():
            tensor.lerp_(parent[name], share)


def _build(job: Job) -> Adaptation:
    card, network = job.parent.card, job.parent.method.classifier
    parent = Parent(network, card.classes, card.classes)
    counts = len(card.classes), len(card.sources)
    seeds.reseed(job.settings.seed, seeds.BUILD)
    setup = Setup(job.settings, card.size, *counts, fresh=True, parent=parent)
    method = Adaptation(setup, job.options, job.teacher_weight, job.sources is not None)
    for point, module in zip(network.inserted_at, network.inserted, strict=True):
        method.classifier.insert(point, deepcopy(module).train())
    return method


def _examples(job: Job) -> Examples:
    site, sources, classes = job.site, job.sources, len(job.parent.card.classes)
    rows, count = site.draws(), len(site.dataset)
    none = np.broadcast_to(
        np.float32(0), (count + len(sources.dataset if sources else ()), classes)
    )
    answers = job.teaching.answers if job.teaching else none
    if sources is None:
        domains = np.full(len(rows), _SITE)
        return Examples(rows, site.labels[rows], domains, site.shard.pixels, {TEACHER: answers})
    return Examples(
        rows=np.concatenate([rows, count + sources.training]),
        labels=np.concatenate([site.labels[rows], sources.dataset.labels[sources.training]]),
        domains=np.repeat([_SITE, _SOURCES], [len(rows), len(sources.training)]),
        inputs=_Stacked(site.shard.pixels, sources.pixels, count),
        cached={TEACHER: _Stacked(answers, none, count)},
    )
