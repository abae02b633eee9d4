"""The report: one HTML page that needs no network. Its lists are capped, and so is its size."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from modekit.core.card import Card
from modekit.core.console import Bar
from modekit.core.evaluation.curves import curve_url
from modekit.core.evaluation.heat_maps import heat_map, overlay
from modekit.core.evaluation.results import Evaluation, Mistake
from modekit.core.files import write_text
from modekit.core.images import Frame, load_image
from modekit.core.model import Inspectable, Model, TrainingSample, unit_rows
from modekit.core.pages import picture_url, render
from modekit.core.predictions import Predictions
from modekit.core.scores import ClassScore, auroc

_MISTAKES = 24
_NEIGHBOURS = 3
_TRAINING_IMAGES = 2000
_SUSPECTS = 100
_DIFFERING = 48
_CURVES = 12
_ROWS = 300
_MATRIX_CLASSES = 30
_SIDE, _SMALL_SIDE = 192, 96
_LONGEST_NAME = 100


@dataclass(frozen=True)
class _Neighbour:
    picture: str
    path: str
    label: str
    similarity: float


@dataclass(frozen=True)
class _Shown:
    mistake: Mistake
    picture: str
    heat: str
    neighbours: list[_Neighbour]


@dataclass(frozen=True)
class _Curve:
    name: str
    picture: str
    auroc: float
    false_alarms: float
    chosen: bool


def write_report(
    path: Path, result: Evaluation, found: Predictions, model: Model, data: Path
) -> None:
    frame, mistakes = model.card.frame, result.mistakes[:_MISTAKES]
    sample = None
    if mistakes and isinstance(model, Inspectable):
        sample = model.training_sample(_TRAINING_IMAGES)
    gallery = []
    with Bar("Drawing heat maps", len(mistakes)) as bar:
        for mistake in mistakes:
            gallery.append(_show(mistake, model, sample))
            bar.advance()
    suspects = (result.suspect_labels or [])[:_SUSPECTS]
    differing = result.against.differing[:_DIFFERING] if result.against else []
    page = render(
        __package__,
        "report.html",
        {"percent": _percent, "short": _short},
        r=result,
        card=model.card,
        data=data.resolve().name,
        rows=_ROWS,
        classes=_class_rows(result),
        matrix=_matrix(found, model.card.classes),
        curves=_curves(result, found, model.card),
        differing=[(each, _thumbnail(each.path, frame)) for each in differing],
        gallery=gallery,
        sample=sample,
        is_run=isinstance(model, Inspectable),
        suspects=[(suspect, _thumbnail(suspect.path, frame)) for suspect in suspects],
    )
    write_text(path, page)


def _show(mistake: Mistake, model: Model, sample: TrainingSample | None) -> _Shown:
    card, neighbours = model.card, []
    image = load_image(mistake.path, card.frame)
    heat = heat_map(model, image, card.classes.index(mistake.predicted))
    if sample and isinstance(model, Inspectable):
        features = model.outputs(image[None]).features
        assert features is not None
        similarities = sample.features @ unit_rows(features)[0]
        for row in np.argsort(-similarities)[:_NEIGHBOURS]:
            path, label = sample.paths[row], card.classes[sample.labels[row]]
            picture = _thumbnail(path, card.frame)
            neighbours.append(_Neighbour(picture, path, label, float(similarities[row])))
    return _Shown(
        mistake, picture_url(image, _SIDE), picture_url(overlay(image, heat), _SIDE), neighbours
    )


def _class_rows(result: Evaluation) -> list[tuple[str, ClassScore]]:
    """The classes that occur or were predicted, the lowest recall first."""
    scored = [(n, s) for n, s in result.per_class.items() if s.images or s.precision is not None]
    return sorted(scored, key=lambda item: 2 if item[1].recall is None else item[1].recall)[:_ROWS]


def _curves(result: Evaluation, found: Predictions, card: Card) -> list[_Curve]:
    """The operating point's class, and then those with the lowest recall."""
    chosen = card.operating_point.label if card.operating_point else None
    names = [name for name, score in result.per_class.items() if score.images]
    names.sort(key=lambda name: (name != chosen, result.per_class[name].recall))
    curves = []
    for name in names[:_CURVES]:
        label = card.classes.index(name)
        if not (own := found.labels == label).all():
            scores, alarms = found.probabilities[:, label], found.predicted[~own] == label
            picture, area = (
                curve_url(found, label, name == chosen),
                auroc(scores[own], scores[~own]),
            )
            curves.append(_Curve(name, picture, area, float(alarms.mean()), name == chosen))
    return curves


def _matrix(found: Predictions, classes: Sequence[str]) -> list[tuple[str, int, list[int]]]:
    """Each true class with its images and their predictions. Of many, those most confused."""
    wrong, count = found[~found.correct], len(classes)
    confused = np.bincount(np.concatenate([wrong.labels, wrong.predicted]), minlength=count)
    shown = np.sort(np.argsort(-confused, kind="stable")[:_MATRIX_CLASSES])
    return [
        (classes[label], int(row.sum()), row[shown].tolist())
        for label, row in zip(shown, found.confusion(shown, count), strict=True)
    ]


def _thumbnail(path: str, frame: Frame) -> str:
    return picture_url(load_image(path, frame), _SMALL_SIDE)


def _percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def _short(name: str) -> str:
    """A long name keeps its end, where a path has the file's own name."""
    return name if len(name) <= _LONGEST_NAME else f"…{name[-_LONGEST_NAME:]}"
