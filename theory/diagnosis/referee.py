"""A second model's opinion of the answers at a site, and how far it counts."""

import numpy as np

from modekit.core.card import Card
from modekit.core.comparison import compare, held_out_accuracy, trust
from modekit.core.data.dataset import DomainDataset, name_key
from modekit.core.errors import InputError, listing
from modekit.core.files import StrPath
from modekit.core.model import Model
from modekit.core.predictions import Predictions
from modekit.core.scores import Floats
from modekit.theory.diagnosis.observation import predict_all
from modekit.theory.diagnosis.results import Referee

_LEAST_HALVINGS, _ENOUGH_HALVINGS = 0.5, 1.25


def require_same_classes(card: Card, referee: Card) -> None:
    if set(map(name_key, referee.classes)) != set(map(name_key, card.classes)):
        raise InputError(
            f"The referee has other classes ({listing(referee.classes)}) than the model "
            f"({listing(card.classes)}). Train one on the same data, with --auto."
        )


def ask(referee: Model, dataset: DomainDataset, found: Predictions) -> Predictions:
    """The referee's predictions for a sample's images, with its own order of the classes."""
    answers = predict_all(referee, dataset, found.rows, "Asking the referee")
    for failure in answers.failures:
        raise InputError(f"The referee cannot read {failure.path}: {failure.message}.")
    return answers


def weigh(
    model: Model, referee: Model, opinion: Floats, found: Predictions, data: StrPath | None = None
) -> tuple[Referee, list[str]]:
    """By its accuracy on held-out sources, and by the two models' mistakes in validation."""
    card, other, notes, weight = model.card, referee.card, [], trust(referee)
    if weight < 1:
        held_out = held_out_accuracy(referee)
        why = "was never scored" if held_out is None else f"had only {held_out:.0%}"
        notes.append(
            f"The referee {why} on held-out sources, so {_counts(weight)} as it stands. At a site "
            "that differs, its predictions are centred, and enter beside the model's own."
        )
    if weight and (scores := compare(model, referee, data)) is None:
        weight = 0
        notes.append("The referee is not trusted, as it shares no source with the model.")
    elif weight and scores and scores.halvings < _ENOUGH_HALVINGS:
        weight *= float(np.interp(scores.halvings, [_LEAST_HALVINGS, _ENOUGH_HALVINGS], [0, 1]))
        notes.append(
            f"On the sources' {scores.images:,} validation images the referee has "
            f"{scores.other:.1%}, and the model {scores.accuracy:.1%}, so {_counts(weight)}. "
            "To be fully trusted, it must make far fewer mistakes there."
        )
    related = _taught(other, card) or _taught(card, other)
    if related:
        notes.append(
            "The referee is not independent, as one of the two models taught the other. "
            "They share mistakes, so the estimate may be too high. Only labels can tell."
        )
    return Referee(
        weight=weight,
        agreement=float((opinion.argmax(axis=1) == found.predicted).mean()),
        confidence=float(opinion.max(axis=1).mean()),
        independent=not related,
    ), notes


def _counts(weight: float) -> str:
    return f"its weight is {weight:.0%}" if weight else "it is not trusted"


def _taught(teacher: Card, student: Card) -> bool:
    return any(record.identity == teacher.identity for record in student.teachers)
