"""`train_auto`: from a folder to the run of its best candidate."""

import math
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from modekit.core.console import command_line, log
from modekit.core.data.index import Data, place_of
from modekit.core.errors import InputError, listing
from modekit.core.files import StrPath, write_json
from modekit.core.run import Run, remember
from modekit.core.stopping import interruptible
from modekit.train.auto import heads
from modekit.train.auto.average import AVERAGE, judge_average, train_average
from modekit.train.auto.candidates import Candidate, accuracy, choose
from modekit.train.auto.network import judge_network
from modekit.train.auto.recipes import Recipe, applicable, read_files, recipes_for
from modekit.train.auto.search import (
    CANDIDATES,
    Search,
    State,
    is_search,
    is_searching,
    newest_search,
    read_state,
)
from modekit.train.config.compare import require_same
from modekit.train.config.layers import gather, merge
from modekit.train.config.settings import Flat
from modekit.train.data.cache import cache_folder
from modekit.train.data.dataset import Dataset
from modekit.train.data.digests import data_digests
from modekit.train.fit.fitting import with_range
from modekit.train.fit.learner import Work
from modekit.train.fit.result import TrainResult, store_result, stored_result
from modekit.train.fit.target import Scored
from modekit.train.hardware import distributed
from modekit.train.hardware.devices import memory_advice
from modekit.train.hardware.seeds import forked_rng
from modekit.train.methods.registry import PROBE, resolve
from modekit.train.models.backbones import warn_of_terms
from modekit.train.runs.folder import SEARCH, claimed, refuse_if_taken


@dataclass(frozen=True, kw_only=True, repr=False)
class AutoResult(TrainResult):
    """The chosen model's run, all the `candidates`, and the `reason` for the choice."""

    candidates: list[Candidate]
    reason: str


def train_auto(
    data: Data,
    *,
    target: str | None = None,
    sources: str | Sequence[str] | None = None,
    out: StrPath | None = None,
    budget: float | None = None,
    candidates: StrPath | Sequence[StrPath] = (),
    preset: str | None = None,
    config: StrPath | None = None,
    settings: Mapping[str, object] | None = None,
    resume: bool = False,
) -> AutoResult:
    """Judge heads on CLIP and DINOv2, a MODE-X network and their averages, and train the best.

    They are judged on sources that are left out in turn. `target` is scored once, at the end.

    Args:
        data: A folder of images, a table, a DataFrame or rows.
        target: A domain to hold out.
        sources: The domains to train on. By default all others.
        out: A new or empty folder for the run. By default one under `runs/`.
        budget: The minutes that it may take.
        candidates: TOML files, each the recipe of a further candidate.
        preset: A recipe for the network.
        config: A TOML file of settings.
        settings: As for `train`. Those of the data hold for all candidates, a probe's options for
            the heads, and the rest for the network.
        resume: Go on with the search at `out`, or with the newest on this data.

    Returns:
        What `train` returns for the chosen model, and each candidate's figures.

    Raises:
        InputError: A setting or the data is wrong, or no candidate's weights are at hand.
        ModekitError: It was interrupted, or ran out of memory.
    """
    if distributed.launched():
        raise InputError("--auto runs in one process. Start it without torchrun.")
    if budget is not None and not 0 < budget < math.inf:
        raise InputError(f"--budget is a number of minutes above 0, not {budget:g}.")
    given = gather(preset, config, {"target": target, "sources": sources}, settings or {})
    added = read_files([candidates] if isinstance(candidates, str | os.PathLike) else candidates)
    place = str(path.resolve()) if (path := place_of(data)) else None
    path = Path(out) if out is not None else newest_search(place) if resume else None
    state = State(data=place, given=given, added=added, budget=budget)
    result = run_search(data, state, path, resuming=bool(resume and path and is_search(path)))
    remember(result.run)
    return result


def run_search(
    data: Data | Dataset, state: State, out: Path | None, resuming: bool, scored: Scored = "kept"
) -> AutoResult:
    if out and resuming and not is_searching(out):
        log.info("It has already finished")
        return _stored(Run(out))
    recipes = recipes_for(state.given, state.added)
    if out and resuming:
        state = _resumed(out, state)
        recipes = recipes_for(state.given, state.added)
    else:
        refuse_if_taken(out)
    settings, pretrained = recipes[0].settings, reached_settings(recipes)["model.pretrained"]
    dataset = Dataset.of(data, settings.data)
    sources = dataset.domains(settings).sources
    found = with_range(settings, sources).data.pixel_range
    recipes = [
        replace(each, settings=resolve(each.settings.flat() | {"data.pixel_range": found}))
        for each in applicable(recipes, sources)
    ]
    if not pretrained:
        lacking = [each.name for each in recipes if _is_head(each)]
        others = [each for each in state.candidates if each.name not in lacking]
        state.candidates = [*(Candidate(name, note=heads.NO_WEIGHTS) for name in lacking), *others]
    first = _usable(state, recipes)[0]
    # Bad data leaves no folder behind.
    dataset.sources(first.settings, not _is_head(first), asks=not resuming)
    digests = data_digests(sources, cache_folder(settings.data.cache))
    if digests != (state.digests or digests):
        raise InputError(
            f"Cannot resume {out}, as the sources' images or labels have changed. Restore them, "
            "or start a new run, which reuses the cached features."
        )
    state.digests = digests
    with claimed(out, "auto", resuming) as run:
        if resuming and not is_searching(run.path):  # another process has finished it
            return _stored(run)
        search = Search(run.path, state, dataset, scored)
        again = [
            "modekit",
            "train",
            dataset.place or "DATA",
            "--auto",
            "--out",
            run.path,
            "--resume",
        ]
        with interruptible(command_line(again)), memory_advice(), forked_rng():
            try:
                _search(search, recipes)
            finally:
                search.save()
        shutil.rmtree(run.path / SEARCH.parent)
    if (over := -search.seconds_left()) > 0:
        log.warning("It took %.1f min more than the budget", over / 60)
    return _stored(run)


def _is_head(recipe: Recipe) -> bool:
    return recipe.settings.method == PROBE


def _usable(state: State, recipes: list[Recipe]) -> list[Recipe]:
    left_out = {each.name for each in state.candidates if each.note == heads.NO_WEIGHTS}
    return [each for each in recipes if each.name not in left_out] or recipes


def reached_settings(recipes: list[Recipe]) -> Flat:
    """The settings of the first head and of the first network, which the user's settings reach."""
    return recipes[0].settings.flat() | next(r for r in recipes if not _is_head(r)).settings.flat()


def _resumed(out: Path, asked: State) -> State:
    state = read_state(out)
    given, added = merge(state.given, asked.given), state.added | asked.added
    require_same(out, *(reached_settings(recipes_for(each, {})) for each in (state.given, given)))
    require_same(out, state.added, added)
    log.info("Resuming %s", out)
    changed = {"given": given, "added": added, "budget": asked.budget or state.budget}
    return state.model_copy(update=changed)


def _search(search: Search, recipes: list[Recipe]) -> None:
    state, done = search.state, {each.name for each in search.state.candidates}
    search.save()
    heads.judge_heads(
        search, [each for each in recipes if _is_head(each) and each.name not in done]
    )
    first = _usable(state, recipes)[0]
    sources = search.dataset.sources(first.settings, not _is_head(first))
    dataset, target = sources.dataset, search.dataset.domains(first.settings).target
    judges = search.judges(sources, state.sample or heads.full_sample(sources))
    counts = dict(zip(dataset.domain_names, np.bincount(dataset.domains).tolist(), strict=True))
    scored = len(target.for_testing()) if target else 0
    for recipe in (each for each in recipes if not _is_head(each) and each.name not in done):
        work = Work(recipe.settings, counts, {"target": scored})
        state.candidates.append(judge_network(search, recipe, judges, work, len(dataset.classes)))
        search.save()
    if max(map(accuracy, state.candidates)) < 0:
        notes = listing(f"{each.name} was {each.note}" for each in state.candidates)
        state.candidates = []
        raise InputError(
            f"No candidate could be judged: {notes}. Go online or raise the --budget, and add "
            "--resume. Or train from scratch, in a new run with --no-pretrained."
        )
    settings = {each.name: each.settings for each in recipes}
    if AVERAGE not in done and (average := judge_average(search, settings, judges)):
        state.candidates.append(average)
    winner, reason = choose(state.candidates)
    log.info("Chose %s, as %s", winner.name, reason)
    for part in (c for c in state.candidates if c.name in (winner.parts or [winner.name])):
        warn_of_terms((own := settings[part.name]).backbone)
        if part.name not in state.recipes:
            limited = own.options["most_images"]
            cut = {} if limited else heads.within_budget(search, part, len(counts), scored)
            state.recipes[part.name] = own.flat() | cut
    if winner.parts:
        _keep(search, train_average(search, winner, settings, judges), winner, reason)
    else:
        _keep(search, Run(search.trial(winner.name).run), winner, reason)


def _keep(search: Search, trial: Run, winner: Candidate, reason: str) -> None:
    """Copy the winner's trial on all sources. The result, which finishes a run, comes last."""
    out, skipped = Run(search.out), shutil.ignore_patterns(".*", Run.RESULT)
    shutil.copytree(trial.path, out.path, ignore=skipped, dirs_exist_ok=True)
    if search.dataset.place is None:
        out.write(
            Run.MANIFEST,
            out.manifest().model_copy(update={"data": str((out / Run.TABLE).resolve())}),
        )
    listed = [asdict(replace(each, chosen=each is winner)) for each in search.state.candidates]
    search.save()
    write_json(
        out / CANDIDATES, {"candidates": listed, "reason": reason, "seconds": search.state.seconds}
    )
    result = stored_result(trial, TrainResult)
    store_result(out, replace(result, held_out_accuracy=winner.held_out_accuracy))


def _stored(run: Run) -> AutoResult:
    result = stored_result(run, AutoResult, **run.read(CANDIDATES, dict))
    [chosen] = [each for each in result.candidates if each.chosen]
    return replace(result, held_out_accuracy=chosen.held_out_accuracy)
