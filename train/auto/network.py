"""The costly candidates: networks, which are judged by a trial for each fold."""

from dataclasses import replace
from statistics import fmean

import numpy as np

from modekit.core.console import log
from modekit.core.loading import batched
from modekit.core.run import Run
from modekit.core.scores import Integers
from modekit.train.auto.candidates import Candidate, accuracy, bar_to_reach, judged
from modekit.train.auto.heads import NO_WEIGHTS
from modekit.train.auto.recipes import Recipe
from modekit.train.auto.search import Search
from modekit.train.config.layers import merge
from modekit.train.config.settings import Flat
from modekit.train.fit.learner import Cost, Work
from modekit.train.fit.network import Network
from modekit.train.models.pretrained import DownloadError
from modekit.train.probe.folds import Fold
from modekit.train.runs.load import load_run

_LEAST_STEPS = 50


def judge_network(
    search: Search, recipe: Recipe, rows: Integers, folds: list[Fold], whole: Work, classes: int
) -> Candidate:
    """`folds` holds positions among `rows`. `whole` is the work of its trial on all sources."""
    state, name, learner = search.state, recipe.name, Network(recipe.settings)
    cost = learner.cost(classes, len(whole.sources))
    unjudged = Candidate(name, bytes=cost.bytes, images_per_second=1 / cost.scoring)
    best, enough = max(map(accuracy, state.candidates), default=-1), recipe.rules.unless_reached
    if enough is not None and best >= enough:
        return replace(unjudged, note=f"not trained: another already has {best:.1%}")
    if name not in state.recipes:
        if (length := _length(search, learner, cost, whole, folds)) is None:
            return replace(unjudged, note="not trained: the budget is too short")
        state.recipes[name] = merge(recipe.settings.flat(), length)
    try:
        scores, counts = _scores(search, recipe, rows, folds)
    except DownloadError as error:
        log.warning("Leaving out %s. %s", name, error)
        return replace(unjudged, note=NO_WEIGHTS)
    if len(scores) < len(folds):
        note = f"stopped: with {fmean(scores):.1%} on {len(scores)} of {len(folds)} folds"
        return replace(unjudged, note=f"{note}, it could not catch up")
    return judged(name, scores, counts, cost.bytes, 1 / cost.scoring)


def _length(
    search: Search, learner: Network, cost: Cost, whole: Work, folds: list[Fold]
) -> Flat | None:
    """Nothing where the usual length fits the budget, or fewer steps, or None if too few fit."""
    runs, steps = 1 + sum(bool(fold.held_out) for fold in folds), learner.plan(whole)[2]
    one_step = replace(whole, settings=whole.settings.model_copy(update={"steps": 1}))
    least, most = (runs * learner.seconds(cost, [work]) for work in (one_step, whole))
    if most <= (left := 0.8 * search.seconds_left()):
        log.info("Training %d networks, for about %.0f min", runs, most / 60)
        return {}
    if left <= least or (affordable := int(steps * (left - least) / (most - least))) < _LEAST_STEPS:
        return None
    log.info("To keep to the budget, the network takes %d steps, not %d", affordable, steps)
    return {"steps": affordable}


def _scores(
    search: Search, recipe: Recipe, rows: Integers, folds: list[Fold]
) -> tuple[list[float], list[int]]:
    """The accuracy and the images of each fold, up to the one after which it cannot win."""
    if not folds[0].held_out:
        result = search.trial(recipe.name)
        return [result.validation_accuracy], [len(Run(result.run).split().validation)]
    sources = search.dataset.sources(recipe.settings)
    scores, bar = list[float](), bar_to_reach(search.state.candidates)
    for number, fold in enumerate(folds):
        if (sum(scores) + len(folds) - number) / len(folds) < bar:
            break
        rest = [n for i, n in enumerate(sources.dataset.domain_names) if i not in fold.held_out]
        model = load_run(
            search.trial(recipe.name, f"fold{number}", rest).run, device=recipe.settings.device
        )
        own = rows[fold.judged]
        found = [model.probabilities(sources.pixels[np.array(some)]) for some in batched(own, 32)]
        predicted = np.array(model.card.classes)[np.concatenate(found).argmax(axis=1)]
        labels = np.array(sources.dataset.classes)[sources.dataset.labels[own]]
        scores.append(float((predicted == labels).mean()))
        log.info(
            "Held-out accuracy in fold %d of %d: %.1f%%", number + 1, len(folds), 100 * scores[-1]
        )
    return scores, [len(fold.judged) for fold in folds]
