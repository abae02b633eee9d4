"""The costly candidates: networks, which are judged by a short trial for each fold."""

from dataclasses import replace
from statistics import fmean

import numpy as np

from modekit.core.console import log
from modekit.core.loading import batched
from modekit.core.scores import Floats
from modekit.train.auto.candidates import Candidate, Judges, accuracy
from modekit.train.auto.heads import NO_WEIGHTS
from modekit.train.auto.recipes import Recipe
from modekit.train.auto.search import Search
from modekit.train.config.layers import merge
from modekit.train.config.settings import Flat
from modekit.train.fit.learner import Cost, Work
from modekit.train.fit.network import Network
from modekit.train.models.pretrained import DownloadError
from modekit.train.probe.fit import accuracies
from modekit.train.runs.load import load_run

_LEAST_STEPS, _LEAST_FOLD_STEPS = 50, 60
_MOST_LAG, _LEAST_LAG = 0.2, 0.03  # behind the best so far, on the same folds
_NEVER = -30.0  # the logit of a class that a fold's sources lack


def judge_network(
    search: Search, recipe: Recipe, judges: Judges, whole: Work, classes: int
) -> Candidate:
    """`whole` is the work of its trial on all sources."""
    state, name, learner = search.state, recipe.name, Network(recipe.settings)
    cost = learner.cost(classes, len(whole.sources))
    unjudged = Candidate(name, bytes=cost.bytes, images_per_second=1 / cost.scoring)
    best, enough = max(map(accuracy, state.candidates), default=-1), recipe.rules.unless_reached
    if enough is not None and best >= enough:
        return replace(unjudged, note=f"not trained: another already has {best:.1%}")
    if name not in state.recipes:
        folds, steps = sum(bool(fold.held_out) for fold in judges.folds), learner.plan(whole)[2]
        share = min(1, max(1 / max(folds, 1), _LEAST_FOLD_STEPS / steps))
        if (length := _length(search, learner, cost, whole, 1 + folds * share)) is None:
            return replace(unjudged, note="not trained: the budget is too short")
        state.recipes[name] = merge(recipe.settings.flat(), length)
        state.fold_steps[name] = max(1, round(share * length.get("steps", steps)))
    try:
        logits = _logits(search, recipe, judges)
    except DownloadError as error:
        log.warning("Leaving out %s. %s", name, error)
        return replace(unjudged, note=NO_WEIGHTS)
    if (done := len(logits)) < len(judges.folds):
        score = fmean(accuracies(logits, judges.labels[:done]))
        note = f"stopped: with {score:.1%} on {done} of {len(judges.folds)} folds"
        return replace(unjudged, note=f"{note}, it was far behind")
    search.keep_logits(name, logits)
    return judges.candidate(name, logits, cost.bytes, 1 / cost.scoring)


def _length(search: Search, learner: Network, cost: Cost, whole: Work, runs: float) -> Flat | None:
    """Nothing where the usual length fits the budget, or fewer steps, or None if too few fit."""
    steps = learner.plan(whole)[2]
    one_step = replace(whole, settings=whole.settings.model_copy(update={"steps": 1}))
    least, most = (runs * learner.seconds(cost, [work]) for work in (one_step, whole))
    if most <= (left := 0.8 * search.seconds_left()):
        log.info("Training the network, for up to about %.0f min", most / 60)
        return {}
    if left <= least or (affordable := int(steps * (left - least) / (most - least))) < _LEAST_STEPS:
        return None
    log.info("To keep to the budget, the network takes %d steps, not %d", affordable, steps)
    return {"steps": affordable}


def _logits(search: Search, recipe: Recipe, judges: Judges) -> list[Floats]:
    """In each fold, up to the one after which it is hopeless."""
    sources = search.dataset.sources(recipe.settings)
    names, classes = sources.dataset.domain_names, sources.dataset.classes
    best = max(search.state.candidates, key=accuracy, default=Candidate(""))
    lag = min(_MOST_LAG, _LEAST_LAG + 1 - accuracy(best))  # the others could hardly make up more
    logits: list[Floats] = []
    for number, fold in enumerate(judges.folds):
        if fold.held_out:
            rest = [name for n, name in enumerate(names) if n not in fold.held_out]
            run = search.trial(recipe.name, f"fold{number}", rest).run
        else:
            run = search.trial(recipe.name).run
        model, rows = load_run(run, device=recipe.settings.device), judges.rows[fold.judged]
        found = [model.probabilities(sources.pixels[np.array(some)]) for some in batched(rows, 32)]
        logits.append(np.full((len(rows), len(classes)), _NEVER, np.float32))
        known = [classes.index(name) for name in model.card.classes]
        logits[-1][:, known] = np.log(np.concatenate(found).clip(min=np.exp(_NEVER)))
        scores = accuracies(logits, judges.labels[: number + 1])
        log.info("Fold %d of %d: %.1f%%", number + 1, len(judges.folds), 100 * scores[-1])
        theirs = list(best.held_out.values())[: number + 1]
        if theirs and fmean(scores) < fmean(theirs) - lag:
            break
    return logits
