"""Scoring any model on labelled images."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path

import numpy as np

from modekit.core import scores
from modekit.core.console import log
from modekit.core.data.dataset import DomainDataset, Split
from modekit.core.data.index import index_dataset
from modekit.core.errors import InputError, listing
from modekit.core.files import StrPath, check_output, write_text
from modekit.core.images import Pixels
from modekit.core.loading import Failure
from modekit.core.model import Model
from modekit.core.pictures import check_picture, save_confusion
from modekit.core.predictions import Predictions, predict_rows
from modekit.core.scores import UNLABELLED
from modekit.core.spreadsheet import csv_line


@dataclass(frozen=True)
class Mistake:
    path: str
    label: str
    predicted: str
    confidence: float


@dataclass(frozen=True)
class Evaluation:
    """Images of `unknown_classes`, which the model lacks, and `failures` enter no score."""

    accuracy: float
    images: int
    balanced_accuracy: float
    calibration_error: float
    per_class: dict[str, scores.ClassScore]
    per_domain: dict[str, float]
    coverage: list[scores.Coverage]
    mistakes: list[Mistake]
    unknown_classes: dict[str, int]
    failures: list[Failure]


def evaluate(
    model: Model,
    folder: StrPath,
    *,
    confusion: StrPath | None = None,
    mistakes: StrPath | None = None,
) -> Evaluation:
    """Score a model on a data set in any layout. Where it has a test split, on that alone.

    Args:
        model: A loaded run or a `Predictor`.
        folder: Labelled images, or a CSV table. Classes are matched to the model's by name.
        confusion: A picture of the confusion matrix to draw.
        mistakes: A CSV file to write, with the images that the model got wrong.

    Returns:
        The scores, the mistakes, and the images that entered no score.

    Raises:
        InputError: The data has none of the model's classes, or no image can be read.
    """
    if confusion is not None:
        check_picture(Path(confusion))
    if mistakes is not None:
        check_output(Path(mistakes))
    dataset = index_dataset(folder, model_classes=model.card.classes)
    log.info("Layout: %s", dataset.layout)
    for problem in dataset.problems:
        log.warning("%s: %s: %s", problem.kind, problem.path, problem.message)
    dataset = images_to_score(dataset)
    predictions = predict_labelled(model, dataset)
    result = _summarise(predictions, dataset, model.card.classes)
    if confusion is not None:
        save_confusion(predictions, model.card.classes, Path(confusion))
    if mistakes is not None:
        rows = [[field.name for field in fields(Mistake)], *map(astuple, result.mistakes)]
        write_text(Path(mistakes), "".join(map(csv_line, rows)))
    return result


def images_to_score(whole: DomainDataset) -> DomainDataset:
    dataset = whole.for_testing()
    if len(dataset) < len(whole):
        log.info("Scoring the %s split: %d of %d images", Split.TEST, len(dataset), len(whole))
    return dataset


def predict_labelled(
    model: Model, dataset: DomainDataset, inspect: Callable[[Pixels], object] | None = None
) -> Predictions:
    """The answers for the images of the model's own classes, of which there must be some."""
    classes = model.card.classes
    rows = np.flatnonzero(dataset.labels_among(classes) != UNLABELLED)
    if not len(rows):
        raise InputError(
            f"{dataset.root} has none of the model's classes ({listing(classes)}). "
            f"It has: {listing(dataset.classes)}. Name the class folders as in training."
        )
    if unknown := _unknown_classes(dataset, classes):
        log.warning("Left out, as the model lacks their class: %s", listing(unknown))
    predictions = predict_rows(model, dataset, rows, "Scoring", inspect=inspect)
    if not predictions:
        first = predictions.failures[0]
        raise InputError(f"No image could be read. {first.path}: {first.message}.")
    return predictions


def _unknown_classes(dataset: DomainDataset, classes: Sequence[str]) -> dict[str, int]:
    labels = dataset.labels[dataset.labels_among(classes) == UNLABELLED]
    return dict(Counter(dataset.classes[label] for label in labels))


def _summarise(found: Predictions, dataset: DomainDataset, classes: Sequence[str]) -> Evaluation:
    correct, wrong = found.correct, found[~found.correct]
    domain_names = [dataset.domain_names[domain] for domain in np.unique(found.domains)]
    by_class = scores.class_scores(found.predicted, found.labels, len(classes))
    by_domain = scores.group_accuracies(correct, found.domains).tolist()
    mistakes = [
        Mistake(dataset.path(row), classes[label], classes[predicted], float(confidence))
        for row, label, predicted, confidence in zip(
            wrong.rows, wrong.labels, wrong.predicted, wrong.confidence, strict=True
        )
    ]
    return Evaluation(
        accuracy=found.accuracy,
        images=len(found),
        balanced_accuracy=float(scores.group_accuracies(correct, found.labels).mean()),
        calibration_error=scores.calibration_error(found.confidence, correct),
        per_class=dict(zip(classes, by_class, strict=True)),
        per_domain=dict(zip(domain_names, by_domain, strict=True)),
        coverage=scores.coverage(found.confidence, correct),
        mistakes=sorted(mistakes, key=lambda mistake: -mistake.confidence),
        unknown_classes=_unknown_classes(dataset, classes),
        failures=found.failures,
    )
