"""Scoring any model on labelled images."""

from collections import Counter
from dataclasses import astuple, dataclass, fields
from pathlib import Path

import numpy as np

from modekit.core import scores
from modekit.core.console import Bar, log
from modekit.core.data.dataset import DomainDataset, Split, name_key
from modekit.core.data.index import index_dataset
from modekit.core.errors import InputError, listing
from modekit.core.files import StrPath, check_output, write_text
from modekit.core.loading import Failure, decode_batches
from modekit.core.model import Model
from modekit.core.pictures import check_picture, save_confusion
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

    `confusion` names a picture of the confusion matrix to draw, and `mistakes` a CSV file.
    """
    if confusion is not None:
        check_picture(Path(confusion))
    if mistakes is not None:
        check_output(Path(mistakes))
    dataset = index_dataset(folder, model_classes=model.card.classes)
    log.info("Layout: %s", dataset.layout)
    for problem in dataset.problems:
        log.warning("%s: %s: %s", problem.kind, problem.path, problem.message)
    result = evaluate_dataset(model, dataset)
    if confusion is not None:
        save_confusion(result, Path(confusion))
    if mistakes is not None:
        rows = [[field.name for field in fields(Mistake)], *map(astuple, result.mistakes)]
        write_text(Path(mistakes), "".join(map(csv_line, rows)))
    return result


def evaluate_dataset(model: Model, whole: DomainDataset) -> Evaluation:
    classes = model.card.classes
    dataset = whole.for_testing()
    if len(dataset) < len(whole):
        log.info("Scoring the %s split: %d of %d images", Split.TEST, len(dataset), len(whole))
    known = {name_key(name): label for label, name in enumerate(classes)}
    labels = np.array([known.get(name_key(name), -1) for name in dataset.classes])[dataset.labels]
    strangers = Counter(dataset.classes[label] for label in dataset.labels[labels < 0])
    if (labels < 0).all():
        raise InputError(
            f"{dataset.root} has none of the model's classes ({listing(classes)}). "
            f"It has: {listing(dataset.classes)}. Name the class folders as in training."
        )
    if strangers:
        log.warning("Left out, as the model lacks their class: %s", listing(strangers))

    rows = np.flatnonzero(labels >= 0)
    readable: list[bool] = []
    failures: list[Failure] = []
    answers, confidences = [], []
    with Bar("Scoring", len(rows)) as bar:
        for batch in decode_batches(map(dataset.path, rows), model.card.frame):
            probabilities = model.probabilities(batch.images)
            answers.append(probabilities.argmax(axis=1))
            confidences.append(probabilities.max(axis=1))
            readable += batch.readable
            failures += batch.failures.values()
            bar.advance(len(batch.paths))
    for failure in failures:
        log.warning("unreadable: %s: %s", failure.path, failure.message)
    if not any(readable):
        raise InputError(f"No image could be read. {failures[0].path}: {failures[0].message}.")

    rows = rows[readable]
    labels, domains = labels[rows], dataset.domains[rows]
    predicted, confidence = np.concatenate(answers), np.concatenate(confidences)
    correct = predicted == labels
    domain_names = [dataset.domain_names[domain] for domain in np.unique(domains)]
    by_class = scores.class_scores(predicted, labels, len(classes))
    by_domain = scores.group_accuracies(correct, domains).tolist()
    mistakes = [
        Mistake(
            dataset.path(rows[i]), classes[labels[i]], classes[predicted[i]], float(confidence[i])
        )
        for i in np.flatnonzero(~correct)
    ]
    return Evaluation(
        accuracy=float(correct.mean()),
        images=len(rows),
        balanced_accuracy=float(scores.group_accuracies(correct, labels).mean()),
        calibration_error=scores.calibration_error(confidence, correct),
        per_class=dict(zip(classes, by_class, strict=True)),
        per_domain=dict(zip(domain_names, by_domain, strict=True)),
        coverage=scores.coverage(confidence, correct),
        mistakes=sorted(mistakes, key=lambda mistake: -mistake.confidence),
        unknown_classes=dict(strangers),
        failures=failures,
    )
