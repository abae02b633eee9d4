"""The costly candidate: a network, trained as plain `modekit train` would train it."""

import math
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from modekit.core.console import log
from modekit.core.data.dataset import DomainDataset
from modekit.core.files import StrPath
from modekit.core.images import typical_size
from modekit.core.predictions import predict_rows
from modekit.core.run import Run
from modekit.train.auto.candidates import Candidate, accuracy, bar_to_reach, judged
from modekit.train.auto.heads import Judges, weight_bytes
from modekit.train.auto.search import Search
from modekit.train.config.layers import merge
from modekit.train.config.settings import Flat, Settings
from modekit.train.data.batches import batch_size
from modekit.train.fit.arguments import train
from modekit.train.fit.defaults import choose_length, with_recipe, with_size
from modekit.train.fit.result import TrainResult
from modekit.train.methods.probe import ProbeOptions
from modekit.train.methods.registry import build_method, resolve
from modekit.train.models.pretrained import DownloadError
from modekit.train.runs.load import load_run
from modekit.train.sweep.estimate import seconds_an_image

ON_ALL_SOURCES = "all"
_CEILING = 0.9
_TINY_SIDE = 48
# Such images are often symbols, which a mirror changes.
_TINY = {"backbone": "convnet", "method": "mode-x", "lr": 2e-3, "augment.flip": False}
_LEAST_STEPS = 50


def network_recipe(given: Flat) -> Flat:
    return {key: value for key, value in given.items() if key not in ProbeOptions.model_fields}


def judge_network(
    search: Search, data: StrPath, judges: Judges, device: torch.device, target_images: int
) -> Candidate:
    state, dataset = search.state, judges.sources.dataset
    recipe = network_recipe(state.given)
    if tiny := _is_tiny(dataset):
        recipe = merge(_TINY if recipe.get("backbone", "convnet") == "convnet" else {}, recipe)
    settings = with_size(resolve(with_recipe(recipe)), device)
    name = f"{settings.method} on {settings.backbone}"
    method = build_method(settings, len(dataset.classes), len(dataset.domain_names), len(dataset))
    seconds = seconds_an_image(method.to(device), settings, len(dataset.classes), device)
    size, rate = weight_bytes(method.classifier), 1 / seconds[1]
    unjudged = Candidate(name, bytes=size, images_per_second=rate)
    if not tiny and (best := max(map(accuracy, state.candidates))) >= _CEILING:
        return replace(unjudged, note=f"not trained: a head already has {best:.1%}")
    if name not in state.recipes:
        if (length := _length(search, judges, settings, device, seconds, target_images)) is None:
            return replace(unjudged, note="not trained: the budget is too short")
        state.recipes[name] = merge(recipe, length)
        search.save()
    try:
        scores, counts = _scores(search, data, judges, state.recipes[name])
    except DownloadError as error:
        log.warning("Leaving out %s. %s", name, error)
        return replace(unjudged, note="left out: its weights are not at hand")
    if len(scores) < len(judges.folds):
        note = f"stopped: with {fmean(scores):.1%} on {len(scores)} of {len(judges.folds)} folds"
        return replace(unjudged, note=f"{note}, it could not catch up")
    return judged(name, scores, counts, size, rate)


def train_into(out: Path, data: StrPath, recipe: Flat) -> TrainResult:
    return train(data, out=out, settings=recipe, resume=Run(out).started)


def _is_tiny(dataset: DomainDataset) -> bool:
    """Whether the images are as small as digits, on which a small network trains in minutes."""
    size = typical_size(map(dataset.path, np.random.default_rng(0).permutation(len(dataset))))
    return size is not None and max(size) <= _TINY_SIDE


def _length(
    search: Search,
    judges: Judges,
    settings: Settings,
    device: torch.device,
    seconds: tuple[float, float],
    target_images: int,
) -> Flat | None:
    """Nothing where the usual length fits the budget, or fewer steps, or None if too few fit."""
    sources, (training, scoring) = judges.sources, seconds
    size = batch_size(settings, len(sources.dataset.domain_names), len(sources.training))
    per_epoch = math.ceil(len(sources.training) / size)
    steps = choose_length(settings, per_epoch, device)[1]
    runs = 1 + sum(bool(fold.held_out) for fold in judges.folds)
    a_step = size * training + len(sources.validation) * scoring / per_epoch
    scored = 2 * runs * len(sources.validation) + len(judges.rows) + target_images
    affordable = (0.8 * search.seconds_left() - scored * scoring) / runs / a_step
    if affordable >= steps:
        log.info("Training %d networks, for about %.0f min", runs, runs * steps * a_step / 60)
        return {}
    if affordable < min(_LEAST_STEPS, steps):
        return None
    log.info("To keep to the budget, the network takes %d steps, not %d", affordable, steps)
    return {"steps": int(affordable)}


def _scores(
    search: Search, data: StrPath, judges: Judges, recipe: Flat
) -> tuple[list[float], list[int]]:
    """The accuracy and the images of each fold, up to the one after which it cannot win."""
    dataset, folds = judges.sources.dataset, judges.folds
    if not folds[0].held_out:
        result = train_into(search.folder / ON_ALL_SOURCES, data, recipe)
        return [result.validation_accuracy], [len(Run(result.run).read(Run.SPLIT)["validation"])]
    scores, bar = list[float](), bar_to_reach(search.state.candidates)
    for number, fold in enumerate(folds):
        if (sum(scores) + len(folds) - number) / len(folds) < bar:
            break
        rest = [name for i, name in enumerate(dataset.domain_names) if i not in fold.held_out]
        without = merge(recipe, {"sources": rest, "target": None})
        run = train_into(search.folder / f"fold{number}", data, without).run
        model = load_run(run, device=recipe.get("device", "auto"))
        found = predict_rows(model, dataset, judges.rows[fold.judged], "Judging")
        scores.append(float(found.correct.mean()))
        log.info(
            "Held-out accuracy in fold %d of %d: %.1f%%", number + 1, len(folds), 100 * scores[-1]
        )
        search.save()
    return scores, [len(fold.judged) for fold in folds]
