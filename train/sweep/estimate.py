"""Trying each variant before a sweep starts: whether it can be built, and how long it will take."""

from collections.abc import Sequence

import numpy as np

from modekit.core.data.dataset import DomainDataset
from modekit.core.errors import InputError
from modekit.train.auto.recipes import applicable, recipes_for
from modekit.train.fit.learner import Work
from modekit.train.fit.trial import learner_for
from modekit.train.methods.registry import build_method, choose_mechanism, resolve
from modekit.train.sweep.tasks import Task
from modekit.train.sweep.variants import AUTO, Variant


def try_variant(
    variant: Variant, tasks: Sequence[Task], dataset: DomainDataset, timed: bool
) -> float:
    """The seconds of its tasks, if `timed`. For `auto`, as if no candidate were stopped."""
    classes, domains = len(dataset.classes), min(len(task.sources) for task in tasks)
    counts = dict(zip(dataset.domain_names, np.bincount(dataset.domains).tolist(), strict=True))
    auto, candidates, total = variant.given["method"] == AUTO, [variant.settings], 0.0
    if auto:
        recipes = applicable(recipes_for(variant.given | {"method": None}, {}), dataset)
        candidates = [each.settings for each in recipes if timed and "+" not in each.name]
    try:
        for settings in candidates:
            if not timed:
                build_method(
                    settings,
                    classes,
                    domains,
                    len(dataset),
                    mechanism=choose_mechanism(settings, None),
                )
                continue
            trials = []
            for task in tasks:
                target, sources = task.given()["target"], {n: counts[n] for n in task.sources}
                own = settings if auto else resolve(task.given())
                work = Work(own, sources, {target: counts[target]}, task.plan.every_checkpoint)
                trials += [work] * (1 + min(len(sources), 5) * (auto and len(sources) > 1))
            learner = learner_for(settings)
            total += learner.seconds(learner.cost(classes, domains), trials)
    except InputError as error:
        raise InputError(f"{variant.name}: {error}") from error
    return total
