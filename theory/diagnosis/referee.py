"""A second model's opinion of the answers at a site, and how far it counts."""

import numpy as np

from modekit.core.card import Card
from modekit.core.comparison import columns_for, compare
from modekit.core.data.dataset import DomainDataset, name_key
from modekit.core.errors import InputError, listing
from modekit.core.files import StrPath
from modekit.core.model import Model
from modekit.core.predictions import Predictions, predict_rows
from modekit.core.scores import Floats
from modekit.theory.diagnosis.results import Referee

_LEAST_HALVINGS, _ENOUGH_HALVINGS = 0.5, 1.25


def require_same_classes(card: Card, referee: Card) -> None:
    if set(map(name_key, referee.classes)) != set(map(name_key, card.classes)):
        raise InputError(
            f"The referee has other classes ({listing(referee.classes)}) than the model "
            f"({listing(card.classes)}). Train one on the same data, with --auto."
        )


def ask(referee: Model, card: Card, dataset: DomainDataset, found: Predictions) -> Floats:
    """The referee's probabilities for a sample's images, in the order of the model's classes."""
    answers = predict_rows(
        referee, dataset, found.rows, "Asking the referee", keep_probabilities=True
    )
    for failure in answers.failures:
        raise InputError(f"The referee cannot read {failure.path}: {failure.message}.")
    return answers.probabilities[:, columns_for(card.classes, referee.card, "referee")]


def weigh(
    model: Model, referee: Model, opinion: Floats, found: Predictions, data: StrPath | None = None
) -> tuple[Referee, list[str]]:
    """By the two models' mistakes on the sources."""
    card, other, notes, weight = model.card, referee.card, [], 0.0
    if (scores := compare(model, referee, data)) is None:
        notes.append("The referee does not count, as it shares no source with the model.")
    else:
        weight = float(np.interp(scores.halvings, [_LEAST_HALVINGS, _ENOUGH_HALVINGS], [0, 1]))
        if weight < 1:
            counts = f"counts {weight:.0%}" if weight else "does not count"
            notes.append(
                f"The referee {counts}: on the sources' {scores.images:,} validation images "
                f"its accuracy is {scores.other:.1%}, and the model's {scores.accuracy:.1%}. "
                "To count fully, it must make far fewer mistakes there."
            )
    related = _taught(other, card) or _taught(card, other)
    if related:
        notes.append(
            "The referee is no independent judge, as one of the two models taught the other. "
            "They share mistakes, so the estimate may be too high. Only labels can tell."
        )
    return Referee(
        weight=weight,
        agreement=float((opinion.argmax(axis=1) == found.predicted).mean()),
        confidence=float(opinion.max(axis=1).mean()),
        independent=not related,
    ), notes


def _taught(teacher: Card, student: Card) -> bool:
    return any(record.identity == teacher.identity for record in student.teachers)
