"""The report: one HTML page that needs no network. Its lists are capped, and so is its size."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image

from modekit.core.console import Bar
from modekit.core.evaluation.heat_maps import heat_map, overlay
from modekit.core.evaluation.results import Evaluation, Mistake
from modekit.core.files import write_text
from modekit.core.images import Frame, Pixels, load_image
from modekit.core.model import Inspectable, Model, TrainingSample, unit_rows
from modekit.core.predictions import Predictions
from modekit.core.scores import clopper_pearson

_MISTAKES = 24
_NEIGHBOURS = 3
_TRAINING_IMAGES = 2000
_SUSPECTS = 100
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


def write_report(
    path: Path, result: Evaluation, found: Predictions, model: Model, data: Path
) -> None:
    from jinja2 import Environment, StrictUndefined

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
    environment = Environment(autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"percent": _percent, "short": _short}
    template = files(__package__).joinpath("report.html").read_text("utf-8")
    page = environment.from_string(template).render(
        r=result,
        card=model.card,
        data=data.resolve().name,
        rows=_ROWS,
        classes=_class_rows(result),
        matrix=_matrix(found, model.card.classes),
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
    return _Shown(mistake, _url(image, _SIDE), _url(overlay(image, heat), _SIDE), neighbours)


def _class_rows(result: Evaluation) -> list[tuple[str, object, tuple[float, float]]]:
    """The classes that occur or were predicted, the lowest recall first."""
    scored = [(n, s) for n, s in result.per_class.items() if s.images or s.precision is not None]
    scored.sort(key=lambda item: 2 if item[1].recall is None else item[1].recall)
    return [
        (name, score, clopper_pearson(round((score.recall or 0) * score.images), score.images))
        for name, score in scored[:_ROWS]
    ]


def _matrix(found: Predictions, classes: Sequence[str]) -> list[tuple[str, int, list[int]]]:
    """Each true class with its images and their predictions. Of many, those most confused."""
    wrong, count = found[~found.correct], len(classes)
    confused = np.bincount(np.concatenate([wrong.labels, wrong.predicted]), minlength=count)
    shown = np.sort(np.argsort(-confused, kind="stable")[:_MATRIX_CLASSES])
    rows = (np.bincount(found.predicted[found.labels == label], minlength=count) for label in shown)
    return [
        (classes[label], int(row.sum()), row[shown].tolist())
        for label, row in zip(shown, rows, strict=True)
    ]


def _thumbnail(path: str, frame: Frame) -> str:
    return _url(load_image(path, frame), _SMALL_SIDE)


def _url(pixels: Pixels, side: int) -> str:
    image, file = Image.fromarray(pixels), io.BytesIO()
    scale = side / max(image.size)
    width, height = (max(1, round(scale * length)) for length in image.size)
    image.resize((width, height)).save(file, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def _percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def _short(name: str) -> str:
    """A long name keeps its end, where a path has the file's own name."""
    return name if len(name) <= _LONGEST_NAME else f"…{name[-_LONGEST_NAME:]}"
