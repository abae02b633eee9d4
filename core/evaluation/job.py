"""Scoring any model on labelled images."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, fields, replace
from itertools import chain
from pathlib import Path

import numpy as np

from modekit.core import scores
from modekit.core.console import log
from modekit.core.data.dataset import DomainDataset, Split
from modekit.core.data.index import Layout, index_dataset
from modekit.core.errors import InputError, listing
from modekit.core.evaluation import rules
from modekit.core.evaluation.labels import suspect_labels
from modekit.core.evaluation.page import write_report
from modekit.core.evaluation.results import Evaluation, Mistake
from modekit.core.files import StrPath, write_text
from modekit.core.images import Pixels
from modekit.core.loading import digest
from modekit.core.model import Inspectable, Model
from modekit.core.outputs import protect_inputs
from modekit.core.pictures import check_picture, protect_dataset, save_confusion
from modekit.core.predictions import Predictions, predict_rows
from modekit.core.run import source_digests
from modekit.core.scores import UNLABELLED, warn_if_few
from modekit.core.spreadsheet import csv_line

_FEW_A_CLASS = 5


def evaluate(
    model: Model,
    folder: StrPath,
    *,
    confusion: StrPath | None = None,
    mistakes: StrPath | None = None,
    report: StrPath | None = None,
    layout: Layout = "auto",
    lists: str | None = None,
    columns: str | Mapping[str, str] | None = None,
    encoding: str | None = None,
) -> Evaluation:
    """Score a model on a data set in any layout. Where it has a test split, on that alone.

    Args:
        model: A loaded run or a `Predictor`.
        folder: Labelled images, or a CSV table. Classes are matched to the model's by name.
        confusion: A picture of the confusion matrix to draw.
        mistakes: A CSV file to write, with the images that the model got wrong.
        report: An HTML page to write, with the scores and a gallery of the mistakes.
        layout, lists, columns, encoding: How to read the data, as for `check`.

    Returns:
        The scores, the mistakes, and the images that entered no score.

    Raises:
        InputError: The data has none of the model's classes, or no image can be read.
    """
    _check_outputs(confusion, mistakes, report)
    dataset = index_dataset(
        folder,
        layout=layout,
        lists=lists,
        columns=columns,
        encoding=encoding,
        model_classes=model.card.classes,
    )
    protect_dataset(confusion, dataset)
    for output in (mistakes, report):
        protect_inputs(output, chain([getattr(model, "path", folder)], dataset.inputs()))
    log.info("Layout: %s", dataset.layout)
    for problem in dataset.problems:
        log.warning("%s", problem)
    dataset = images_to_score(dataset)
    seen, digests = source_digests(model), list[int]()
    collect = (lambda images: digests.extend(map(digest, images))) if seen else None
    inspected = report is not None and isinstance(model, Inspectable)
    predictions = predict_labelled(model, dataset, collect, inspected)
    result = _summarise(predictions, dataset, model.card.classes)
    if model.card.has_rules:
        result = _with_rules(result, model, dataset, predictions)
    if inspected:
        suspects = suspect_labels(predictions, dataset, model.card.classes)
        result = replace(result, suspect_labels=suspects)
    if seen:
        result = replace(result, trained_on=sum(found in seen for found in digests))
    if result.trained_on:
        log.warning(
            "%d of the %d test images were trained on or used for validation, which flatters "
            "the accuracy",
            *(result.trained_on, result.images),
        )
    if sites := model.card.adapted_to:
        result = replace(result, adapted_to=sites)
    warn_if_few(result.images, result.accuracy_interval, "accuracy")
    if few := [name for name, score in result.per_class.items() if 0 < score.images < _FEW_A_CLASS]:
        log.warning("The recall rests on fewer than %d images for: %s", _FEW_A_CLASS, listing(few))
    if confusion is not None:
        save_confusion(predictions, model.card.classes, Path(confusion))
    if mistakes is not None:
        rows = [[field.name for field in fields(Mistake)], *map(astuple, result.mistakes)]
        write_text(Path(mistakes), "".join(map(csv_line, rows)))
    if report is not None:
        write_report(Path(report), result, predictions, model, Path(folder))
    return result


def _check_outputs(
    confusion: StrPath | None, mistakes: StrPath | None, report: StrPath | None
) -> None:
    if confusion is not None:
        check_picture(Path(confusion))
    if report is not None and Path(report).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report {report}: the name must end in .html.")
    for flag, other in (("--confusion", confusion), ("--report", report)):
        if mistakes and other and Path(mistakes).resolve() == Path(other).resolve():
            raise InputError(f"{flag} and --mistakes both name {mistakes}. Change one.")


def _with_rules(
    result: Evaluation, model: Model, dataset: DomainDataset, known: Predictions
) -> Evaluation:
    """The rules are measured on the images of the classes that the model lacks, too."""
    rows, found = np.flatnonzero(dataset.labels_among(model.card.classes) == UNLABELLED), known
    if len(rows):
        found = known + predict_rows(model, dataset, rows, "Scoring the other classes")
    return replace(
        result,
        unknown=rules.unknown_scores(model.card, found),
        accepted=rules.accepted_scores(model.card, found),
        failures=found.failures,
    )


def images_to_score(whole: DomainDataset) -> DomainDataset:
    dataset = whole.for_testing()
    if len(dataset) < len(whole):
        log.info("Scoring the %s split: %d of %d images", Split.TEST, len(dataset), len(whole))
    return dataset


def predict_labelled(
    model: Model,
    dataset: DomainDataset,
    inspect: Callable[[Pixels], object] | None = None,
    with_features: bool = False,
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
        log.warning(
            "Left out of the accuracy, as the model lacks their class: %s", listing(unknown)
        )
    predictions = predict_rows(
        model,
        dataset,
        rows,
        "Scoring",
        inspect=inspect,
        keep_probabilities=with_features,
        keep_features=with_features,
    )
    if not predictions:
        first = predictions.failures[0]
        raise InputError(f"No image could be read. {first.path}: {first.message}.")
    return predictions


def _unknown_classes(dataset: DomainDataset, classes: Sequence[str]) -> dict[str, int]:
    labels = dataset.labels[dataset.labels_among(classes) == UNLABELLED]
    return dict(Counter(dataset.classes[label] for label in labels))


def _summarise(found: Predictions, dataset: DomainDataset, classes: Sequence[str]) -> Evaluation:
    correct, wrong = found.correct, found[~found.correct]
    domains, sizes = np.unique(found.domains, return_counts=True)
    domain_names = [dataset.domain_names[domain] for domain in domains]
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
        accuracy_interval=scores.clopper_pearson(int(correct.sum()), len(found)),
        per_domain_interval={
            name: scores.clopper_pearson(round(accuracy * images), images)
            for name, accuracy, images in zip(domain_names, by_domain, sizes.tolist(), strict=True)
        },
        failures=found.failures,
    )
