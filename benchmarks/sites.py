"""The models and the sites on which `estimators.py` tests a diagnosis."""

import io
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFilter

from modekit.core import Frame, load_image
from modekit.core.data.dataset import DomainDataset, Entry
from modekit.core.data.index import index_dataset
from modekit.core.data.site import Site
from modekit.core.files import cache_home
from modekit.core.predictions import predict_rows
from modekit.core.scores import Floats
from modekit.theory.diagnosis.observation import Observation, observe
from modekit.theory.diagnosis.referee import weigh
from modekit.theory.diagnosis.results import Referee
from modekit.train import TrainedModel, load_run, train, train_auto
from modekit.train.adaptation.teacher import open_teacher
from modekit.train.runs.images import RunImages

Opinion = tuple[Referee, Floats]

_DIGITS = {"backbone": "convnet", "steps": 400, "lr": 2e-3, "settings": {"augment.flip": False}}
_PLAIN = {"model.fit_head": False, "model.freeze_batch_norm": False, "model.freeze_stages": 0}
_RESNET = {"backbone": "resnet18", "size": 96, "settings": _PLAIN}
_SHORT, _LONG = _RESNET | {"steps": 150, "lr": 2e-3}, _RESNET | {"epochs": 3, "lr": 1e-3}
_DIGIT_SOURCES = ("mnist,usps", "mnist,mnist_m", "mnist_m,usps", "mnist", "mnist_m", "usps")
# Each model by its name: the data, whether it has a referee, and how it is trained.
MODELS: dict[str, tuple[str, bool, dict[str, Any]]] = {
    **{
        f"erm-{sources}": ("digits", sources == "mnist,usps", _DIGITS | {"sources": sources})
        for sources in _DIGIT_SOURCES
    },
    **{
        f"mode-x-{sources}": ("digits", False, _DIGITS | {"sources": sources, "method": "mode-x"})
        for sources in ("mnist,usps", "mnist")
    },
    **{
        f"erm-{target}": ("pacs", True, _LONG | {"target": target})
        for target in ("cartoon", "sketch", "art_painting", "photo")
    },
    "erm-art_painting,photo": ("pacs", False, _SHORT | {"sources": "art_painting,photo"}),
}
_SCORED, _CORRUPTED_A_SOURCE = 1500, 100


def _jpeg(image: Image.Image) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=8)
    return Image.open(file)


def _noise(image: Image.Image) -> Image.Image:
    pixels = np.asarray(image)
    noisy = np.random.default_rng(int(pixels.sum())).normal(pixels, 40)
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


CORRUPTIONS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "blur": lambda image: image.filter(ImageFilter.GaussianBlur(2)),
    "noise": _noise,
    "darkness": lambda image: image.point(lambda value: value // 5),
    "jpeg": _jpeg,
}


@dataclass(frozen=True)
class Case:
    """`seen` has no labels. They are in `labels`, and `accuracy` is on up to 1,500 images."""

    data: str
    model: str
    kind: str
    name: str
    seen: Observation
    labels: np.ndarray
    accuracy: float


def _skewed(dataset: DomainDataset, ratio: float) -> DomainDataset:
    """Each class keeps `ratio` of the share of the one before."""
    return dataset.where(np.random.default_rng(0).random(len(dataset)) < ratio**dataset.labels)


def corrupted(clean: DomainDataset, kind: str, frame: Frame, folder: Path) -> DomainDataset:
    entries = []
    for domain, name in enumerate(clean.domain_names):
        rows = np.random.default_rng(0).permutation(np.flatnonzero(clean.domains == domain))
        for row in rows[:_CORRUPTED_A_SOURCE]:
            path = folder / kind / name / f"{clean.entries[row].file.replace('/', '-')}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            CORRUPTIONS[kind](Image.fromarray(load_image(clean.path(row), frame))).save(path)
            entries.append(Entry(str(path.absolute()), clean.entries[row].label, kind))
    return DomainDataset.of(folder, "drawn", entries)


def _sites(model: TrainedModel, data: Path, out: Path) -> Iterator[tuple[str, str, DomainDataset]]:
    dataset, images = index_dataset(data), RunImages(model.run, model.card.frame)
    for domain in sorted(set(dataset.domain_names) - model.card.sources.keys()):
        yield "natural", domain, dataset.only([domain])
        yield "natural and skewed", domain, _skewed(dataset.only([domain]), 0.6)
    paths = {Path(images.paths[row]) for row in images.validation}
    rows = range(len(dataset))
    validation = dataset.where(
        np.array([Path(dataset.path(row)).resolve() in paths for row in rows])
    )
    for kind in CORRUPTIONS:
        yield "corrupted", kind, corrupted(validation, kind, model.card.frame, out / "corrupted")
    yield "skewed", "sources", _skewed(validation, 0.5)


def _measure(name: str, data: Path, out: Path) -> Iterator[Case]:
    data_name, _, recipe = MODELS[name]
    model = load_run(train(data, out=out / name, resume=True, **{"method": "erm"} | recipe).run)
    for kind, title, dataset in _sites(model, data, out):
        site = Site.of(title, dataset, 0)
        seen = observe(model, site)
        found, correct = seen.predictions, seen.predictions.correct
        if len(rest := site.order[len(found) : _SCORED]):
            correct = np.append(correct, predict_rows(model, dataset, rest, "Scoring").correct)
        bare = replace(seen, predictions=replace(found, labels=np.full(len(found), -1)))
        yield Case(data_name, name, kind, title, bare, found.labels, correct.mean())


def _ask_referee(name: str, data: Path, out: Path) -> Iterator[Opinion]:
    """The referee is what --auto makes of the model's own sources."""
    model = load_run(out / name)
    sources = list(model.card.sources)
    run = train_auto(data, sources=sources, out=out / f"auto-{','.join(sources)}", resume=True)
    referee = open_teacher(run.run, cache_home(), torch.device("cpu"))
    for case in cases(name, data, out):
        paths = [str(Path(path).absolute()) for path in case.seen.paths]
        dataset = DomainDataset.of(out, "listed", [Entry(path, "", "site") for path in paths])
        answers = referee.answers(dataset, model.card.classes)[np.argsort(np.argsort(paths))]
        yield weigh(model, referee.model, answers, case.seen.predictions)[0], answers


def _kept(file: Path, items: Iterator[Any]) -> list[Any]:
    if not file.exists():
        file.write_bytes(pickle.dumps(list(items)))
    return pickle.loads(file.read_bytes())


def cases(name: str, data: Path, out: Path) -> list[Case]:
    """The runs and their answers are kept in `out`."""
    return _kept(out / f"{name}.pickle", _measure(name, data, out))


def opinions(name: str, data: Path, out: Path) -> list[Opinion]:
    """One for each case, or none where the model has no referee."""
    return _kept(out / f"{name}.referee", _ask_referee(name, data, out)) if MODELS[name][1] else []
