"""Trying each variant before a sweep starts: whether it can be built, and how long it will take."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch

from modekit.core.errors import InputError
from modekit.train.config.settings import Settings
from modekit.train.data.batches import batch_size
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Method, updater_for, use_bfloat16
from modekit.train.engine.training import evaluation_period
from modekit.train.fit.defaults import choose_length, with_size
from modekit.train.hardware.devices import choose_device, uses_bfloat16
from modekit.train.methods.registry import build_method, choose_mechanism, is_probe
from modekit.train.sweep.tasks import Task
from modekit.train.sweep.variants import Variant

_MOST_TIMED_IMAGES = 256


def build(variant: Variant, tasks: Sequence[Task], classes: int, device: torch.device) -> Method:
    """With random weights, for the fewest sources that any of its tasks has."""
    settings = with_size(variant.settings, device)
    domains = min(len(task.sources) for task in tasks)
    try:
        mechanism = choose_mechanism(settings, None)
        return build_method(settings, classes, domains, _MOST_TIMED_IMAGES, mechanism=mechanism)
    except InputError as error:
        raise InputError(f"{variant.name}: {error}") from error


def seconds_for(
    variant: Variant, tasks: Sequence[Task], classes: int, counts: Mapping[str, int]
) -> float:
    """Steps and evaluations, from a few timed on random images. Decoding is left out."""
    device = choose_device(variant.settings.device)
    method = build(variant, tasks, classes, device).to(device)
    sized = with_size(variant.settings, device)
    training, scoring = seconds_an_image(method, sized, classes, device)
    if is_probe(sized):  # each image is encoded once, for all tasks
        used = {name for task in tasks for name in (*task.sources, task.job.target)}
        return scoring * sum(counts[name] for name in used)
    total = 0.0
    for task in tasks:
        settings = task.settings()
        assert settings.sources and settings.target
        images = sum(counts[name] for name in settings.sources)
        validation = round(settings.data.validation * images)
        size = batch_size(settings, len(settings.sources), images - validation)
        per_epoch = math.ceil((images - validation) / size)
        _, steps = choose_length(settings, per_epoch, device)
        evaluations = math.ceil(steps / evaluation_period(settings, steps, per_epoch))
        scored = (1 + (evaluations if task.every_checkpoint else 0)) * counts[settings.target]
        total += steps * size * training + ((evaluations + 1) * validation + scored) * scoring
    return total


def seconds_an_image(
    method: Method, settings: Settings, classes: int, device: torch.device
) -> tuple[float, float]:
    """In a training step, and in scoring."""
    use_bfloat16(method, uses_bfloat16(settings.precision, device))
    size, update = (
        batch_size(settings, method.domains, _MOST_TIMED_IMAGES),
        updater_for(method, settings),
    )
    assert settings.size
    images = torch.rand(size, 3, *settings.size, device=device)

    def draw(rows: torch.Tensor) -> Batch:
        labels, domains = rows % classes, rows % method.domains
        return Batch(images[rows % size], labels, domains, rows=rows, draw=draw)

    def timed(job: Callable[[int], torch.Tensor]) -> float:
        """Reading a result waits for the device. The first call warms up."""
        job(0).sum().item()
        start = time.perf_counter()
        for step in (1, 2):
            job(step).sum().item()
        return (time.perf_counter() - start) / 2 / size

    batch = draw(torch.arange(size, device=device))
    training = timed(lambda step: method.step(replace(batch, step=step), update)["loss"])
    with torch.no_grad():
        return training, timed(lambda _: method.eval().classifier(images))
