"""Scoring any model on labelled images."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, fields, replace
from pathlib import Path
from typing import Unpack

import numpy as np

from modekit.core import scores
from modekit.core.console import log
from modekit.core.data.dataset import DomainDataset, Split
from modekit.core.data.index import Data, index_dataset
from modekit.core.data.reading import Reading, index_options, with_range
from modekit.core.errors import InputError, listing
from modekit.core.evaluation import rules
from modekit.core.evaluation.against import check_pair, compare, seen_by
from modekit.core.evaluation.labels import suspect_labels
from modekit.core.evaluation.operating_point import point_scores
from modekit.core.evaluation.page import write_report
from modekit.core.evaluation.results import Evaluation, Mistake
from modekit.core.files import StrPath, write_text
from modekit.core.lineage import Mask
from modekit.core.model import Inspectable, Model, as_model
from modekit.core.outputs import protect
from modekit.core.pictures import check_picture, protect_dataset, save_confusion
from modekit.core.predictions import Predictions, predict_rows
from modekit.core.run import run_of
from modekit.core.scores import UNLABELLED, warn_if_few
from modekit.core.spreadsheet import csv_line

_FEW_A_CLASS = 5


def evaluate(
    model: Model | StrPath,
    folder: Data,
    *,
    include_seen: bool = False,
    against: Model | StrPath | None = None,
    margin: float | None = None,
    confusion: StrPath | None = None,
    mistakes: StrPath | None = None,
    report: StrPath | None = None,
    **reading: Unpack[Reading],
) -> Evaluation:
    """Score a model on a data set in any layout. Where it has a test split, on that alone.

    Args:
        model: A run or an ONNX file, loaded or by its path.
        folder: Labelled images, a table or a DataFrame. Classes are matched by name.
        include_seen: Also score the images that the model was trained or validated on, as when
            looking for wrong labels among them. The scores then say nothing of new images.
        against: Another model to compare it with. What either has seen enters no score.
        margin: The difference between them that does not count, as a fraction. By default 0.03,
            and 0.1 in a class's recall.
        confusion: A picture of the confusion matrix to draw.
        mistakes: A CSV file to write, with the images that the model got wrong.
        report: An HTML page to write, with the scores and a gallery of the mistakes.
        reading: How to read the data, as for `check`.

    Returns:
        The scores, the mistakes, and the images that entered no score.

    Raises:
        InputError: The data has none of the model's classes, no image can be read, or the
            model has seen them all.
    """
    _check_outputs(confusion, mistakes, report)
    _check_comparison(against is not None, margin, include_seen)
    model = with_range(as_model(model), reading.get("pixel_range"))
    other = None if against is None else with_range(as_model(against), reading.get("pixel_range"))
    dataset = index_dataset(folder, model_classes=model.card.classes, **index_options(reading))
    protect_dataset(confusion, dataset)
    log.info("Layout: %s", dataset.layout)
    for problem in dataset.problems:
        log.warning("%s", problem)
    dataset = images_to_score(dataset)
    if other:
        check_pair(model, other, dataset)
    inspected = report is not None and isinstance(model, Inspectable)
    predictions = predict_labelled(model, dataset, inspected, report is not None)
    seen = seen_by([model, other] if other else [model], predictions)
    if other:
        predictions = unseen(predictions, seen, dataset.name, who="one of the models")
    elif not include_seen:
        predictions = unseen(predictions, seen, dataset.name, ", or add --include-seen")
    result = _summarise(predictions, dataset, model.card.classes)
    if point := model.card.operating_point:
        label = model.card.classes.index(point.label)
        result = replace(result, operating_point=point_scores(point, label, predictions))
    if other:
        result = replace(result, against=compare(model, other, dataset, predictions, margin))
    if model.card.has_rules:
        result = _with_rules(result, model, dataset, predictions)
    if inspected:
        suspects = suspect_labels(predictions, dataset, model.card.classes)
        result = replace(result, suspect_labels=suspects)
    result = replace(
        result,
        trained_on=int(seen.sum()) if seen.any() or run_of(model) else None,
        includes_seen=include_seen and bool(seen.any()),
        adapted_to=model.card.adapted_to,
        blank=predictions.keys["path"][predictions.blank].tolist(),
    )
    warn_if_few(result.images, result.accuracy_interval, "accuracy")
    if few := [name for name, score in result.per_class.items() if 0 < score.images < _FEW_A_CLASS]:
        log.warning("The recall rests on fewer than %d images for: %s", _FEW_A_CLASS, listing(few))
    if confusion is not None:
        save_confusion(predictions, model.card.classes, Path(confusion))
    if mistakes is not None:
        rows = [[field.name for field in fields(Mistake)], *map(astuple, result.mistakes)]
        write_text(Path(mistakes), "".join(map(csv_line, rows)))
    if report is not None:
        write_report(Path(report), result, predictions, model, Path(dataset.name))
    return result


def _check_comparison(against: bool, margin: float | None, include_seen: bool) -> None:
    if margin is not None and not against:
        raise InputError("--margin needs --against, the model to compare with.")
    if margin is not None and not 0 <= margin < 1:
        raise InputError(f"--margin is a fraction from 0 to 1, such as 0.02, not {margin}.")
    if against and include_seen:
        raise InputError("--include-seen would favour one of the models, so --against refuses it.")


def _check_outputs(
    confusion: StrPath | None, mistakes: StrPath | None, report: StrPath | None
) -> None:
    if confusion is not None:
        check_picture(Path(confusion))
    if report is not None and Path(report).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report {report}: the name must end in .html.")
    protect(report, "report")
    protect(mistakes, "table of mistakes")
    for flag, other in (("--confusion", confusion), ("--report", report)):
        if mistakes and other and Path(mistakes).resolve() == Path(other).resolve():
            raise InputError(f"{flag} and --mistakes both name {mistakes}. Change one.")


def _with_rules(
    result: Evaluation, model: Model, dataset: DomainDataset, known: Predictions
) -> Evaluation:
    """The rules are measured on the images of the classes that the model lacks, too."""
    rows, found = np.flatnonzero(dataset.labels_among(model.card.classes) == UNLABELLED), known
    if len(rows):
        more = predict_rows(model, dataset, rows, "Scoring the other classes", decide=True)
        found = known.answers_only + more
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


def unseen(
    found: Predictions, seen: Mask, name: str, remedy: str = "", who: str = "the model"
) -> Predictions:
    """Without the images that the model, a parent or a teacher has `seen` with their labels."""
    if seen.all():
        raise InputError(
            f"{who.capitalize()} was trained or validated on all {len(found)} images of {name}, so "
            f"a score would be inflated. Give other images{remedy}."
        )
    if seen.any():
        log.warning(
            "Leaving out %d of the %d images of %s, which %s was trained or validated on",
            *(seen.sum(), len(found), name, who),
        )
    return found[~seen]


def predict_labelled(
    model: Model,
    dataset: DomainDataset,
    with_features: bool = False,
    keep_probabilities: bool = False,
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
        keep_probabilities=with_features or keep_probabilities,
        keep_features=with_features,
        decide=True,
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
    mistakes = [
        Mistake(dataset.path(row), classes[label], classes[predicted], float(confidence))
        for row, label, predicted, confidence in zip(
            wrong.rows, wrong.labels, wrong.predicted, wrong.confidence, strict=True
        )
    ]
    return Evaluation(
        accuracy=found.accuracy,
        images=len(found),
        balanced_accuracy=found.balanced_accuracy,
        calibration_error=scores.calibration_error(found.confidence, correct),
        per_class=found.per_class(classes),
        per_domain=found.per_domain(dataset.domain_names),
        coverage=scores.coverage(found.confidence, correct),
        mistakes=sorted(mistakes, key=lambda mistake: -mistake.confidence),
        unknown_classes=_unknown_classes(dataset, classes),
        accuracy_interval=scores.clopper_pearson(int(correct.sum()), len(found)),
        per_domain_interval=found.per_domain_interval(dataset.domain_names),
        failures=found.failures,
    )
