"""`train_auto`: from a folder to the run of its best candidate."""

import hashlib
import math
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from modekit.core.console import command_line, log
from modekit.core.errors import InputError, listing
from modekit.core.files import StrPath, replacing, write_json
from modekit.core.run import Run
from modekit.train.auto import heads, network
from modekit.train.auto.candidates import Candidate, choose
from modekit.train.auto.search import (
    CANDIDATES,
    Search,
    State,
    is_search,
    is_searching,
    newest_search,
    read_state,
)
from modekit.train.config.compare import changed_settings
from modekit.train.config.layers import gather, merge
from modekit.train.config.settings import Flat
from modekit.train.data.domains import Domains, read_sources
from modekit.train.data.sources import Sources
from modekit.train.engine.interrupt import Interrupted, interruptible
from modekit.train.fit.result import TrainResult, stored_result
from modekit.train.hardware import distributed
from modekit.train.hardware.devices import choose_device, memory_advice
from modekit.train.hardware.seeds import forked_rng
from modekit.train.methods.registry import resolve
from modekit.train.runs.folder import new_folder, refuse_if_taken

_NOT_WITH_AUTO = ("method", "mechanism", "init", "teacher")


@dataclass(frozen=True, kw_only=True)
class AutoResult(TrainResult):
    """The chosen model's run, all the `candidates`, and the `reason` for the choice."""

    candidates: list[Candidate]
    reason: str


def train_auto(
    data: StrPath,
    *,
    target: str | None = None,
    sources: str | Sequence[str] | None = None,
    out: StrPath | None = None,
    budget: float | None = None,
    preset: str | None = None,
    config: StrPath | None = None,
    settings: Mapping[str, object] | None = None,
    resume: bool = False,
) -> AutoResult:
    """Judge heads on CLIP and DINOv2, their average and a MODE network, and train the best.

    They are judged on sources that are left out in turn. `target` is scored once, at the end.

    Args:
        data: A folder of images, or a CSV table.
        target: A domain to hold out.
        sources: The domains to train on. By default all others.
        out: A new or empty folder for the run. By default one under `runs/`.
        budget: The minutes that it may take.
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
    named = {key: v for key, v in {"target": target, "sources": sources}.items() if v is not None}
    given = gather(preset, config, named, settings or {})
    given = {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in given.items()}
    _check(given, budget)
    path = Path(out) if out is not None else newest_search(data) if resume else None
    if path and resume and is_search(path) and not is_searching(path):
        log.info("It has already finished")
        return _stored(Run(path))
    if path and resume and is_searching(path):
        search = Search(path, _resumed(path, given, budget))
    else:
        _refuse_if_taken(path)
        state = State(data=str(Path(data).resolve()), given=given, budget=budget)
        search = Search(path or Path(), state)
    shared = resolve(heads.head_recipe(search.state.given, heads.BACKBONES[0]))
    domains, read = read_sources(data, shared, keep_pixels=False)
    search.out = path or new_folder("auto")
    again = command_line(["modekit", "train", data, "--auto", "--out", search.out, "--resume"])
    with search.claimed(), interruptible(again), memory_advice(), forked_rng():
        try:
            _search(search, data, domains, read, shared.device)
        except Interrupted:  # a candidate's own command would resume that candidate alone
            raise KeyboardInterrupt from None
    shutil.rmtree(search.folder)
    if (over := -search.seconds_left()) > 0:
        log.warning("It took %.1f min more than the budget", over / 60)
    return _stored(Run(search.out))


def _search(
    search: Search, data: StrPath, domains: Domains, sources: Sources, device_name: str
) -> None:
    state, device, out = search.state, choose_device(device_name), Run(search.out)
    _check_same_images(search, sources)
    target_images = 0 if domains.target is None else len(domains.target.for_testing())
    if not state.candidates:
        heads.judge_heads(search, sources, device, _resolved(state.given)["model.pretrained"])
    assert state.sample
    judges = heads.Judges.of(sources, state.sample)
    if state.network is None:
        state.network = network.judge_network(search, data, judges, device, target_images)
        search.save()
    candidates = [*state.candidates, state.network]
    if all(each.held_out_accuracy is None for each in candidates):
        notes = listing(f"{each.name} was {each.note}" for each in candidates)
        state.candidates, state.network = [], None
        raise InputError(
            f"No candidate could be judged: {notes}. Go online or raise the --budget, and add "
            "--resume. Or train from scratch, in a new run with --no-pretrained."
        )
    winner, reason = choose(candidates)
    log.info("Chose %s, as %s", winner.name, reason)
    if winner.name not in state.recipes:
        count = len(sources.dataset.domain_names)
        state.recipes[winner.name] = heads.final_recipe(search, winner, count, target_images)
        search.save()
    if (
        winner is state.network
        and (trained := Run(search.folder / network.ON_ALL_SOURCES)).finished
    ):
        _copy_run(trained, out)
    else:
        network.train_into(out.path, data, state.recipes[winner.name])
    listed = [asdict(replace(each, chosen=each is winner)) for each in candidates]
    write_json(out / CANDIDATES, {"candidates": listed, "reason": reason})


def _check(given: Flat, budget: float | None) -> None:
    if distributed.launched():
        raise InputError("--auto runs in one process. Start it without torchrun.")
    if budget is not None and not 0 < budget < math.inf:
        raise InputError(f"--budget is a number of minutes above 0, not {budget:g}.")
    if clashing := [key for key in _NOT_WITH_AUTO if given.get(key)]:
        raise InputError(
            f"--auto chooses the model itself, so it takes no {listing(clashing)}. "
            "Leave out one of the two."
        )
    _resolved(given)


def _resolved(given: Flat) -> Flat:
    head = resolve(heads.head_recipe(given, heads.BACKBONES[0]))
    return head.flat() | resolve(network.network_recipe(given)).flat()


def _refuse_if_taken(out: Path | None) -> None:
    if out and is_searching(out):
        raise InputError(f"{out} holds a search. Give another --out, or add --resume to go on.")
    if out:
        refuse_if_taken(out)


def _resumed(out: Path, given: Flat, budget: float | None) -> State:
    state = read_state(out)
    merged = merge(state.given, given)
    if changes := changed_settings(_resolved(state.given), _resolved(merged)):
        raise InputError(
            f"Cannot resume {out} with other settings: {'; '.join(changes)}. "
            "Leave them out, or start a new run."
        )
    log.info("Resuming %s", out)
    recipes = {name: merge(recipe, _movable(merged)) for name, recipe in state.recipes.items()}
    changed = {"given": merged, "recipes": recipes, "budget": budget or state.budget}
    return state.model_copy(update=changed)


def _movable(given: Flat) -> Flat:
    return {key: given[key] for key in ("device", "data.cache") if key in given}


def _check_same_images(search: Search, sources: Sources) -> None:
    dataset = sources.dataset
    hashed = hashlib.sha256(ascii([dataset.classes, dataset.domain_names]).encode())
    for column in (sources.digests, dataset.labels, dataset.domains):
        hashed.update(column.tobytes())
    if search.state.images not in (None, hashed.hexdigest()):
        raise InputError(
            f"Cannot resume {search.out}, as the sources' images or labels have changed. Restore "
            "them, or start a new run, which reuses the cached features."
        )
    search.state.images = hashed.hexdigest()


def _copy_run(source: Run, out: Run) -> None:
    """The result comes last, as it marks a run as finished."""
    for path in sorted(source.path.glob("[!.]*"), key=lambda path: path.name == Run.RESULT):
        if path.is_dir():
            shutil.copytree(path, out / path.name, dirs_exist_ok=True)
        else:
            with replacing(out / path.name) as partial:
                shutil.copyfile(path, partial)


def _stored(run: Run) -> AutoResult:
    found = run.read(CANDIDATES)
    candidates = [Candidate(**each) for each in found["candidates"]]
    [chosen] = [each for each in candidates if each.chosen]
    result = asdict(replace(stored_result(run), held_out_accuracy=chosen.held_out_accuracy))
    return AutoResult(**result, candidates=candidates, reason=found["reason"])
