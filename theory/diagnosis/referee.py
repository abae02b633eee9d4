"""A second model's opinion of the answers at a site, and how far it counts."""

from dataclasses import dataclass

import numpy as np

from modekit.core.card import Card
from modekit.core.data.dataset import DomainDataset, name_key
from modekit.core.errors import InputError, listing
from modekit.core.model import Model
from modekit.core.predictions import Predictions, predict_rows
from modekit.core.scores import Floats, error_halvings
from modekit.theory.diagnosis.results import Referee

_LEAST_HALVINGS, _ENOUGH_HALVINGS = 0.5, 1.25


@dataclass(frozen=True)
class Opinion:
    """A referee's `probabilities` for a sample's images, in the order of the model's classes."""

    card: Card
    probabilities: Floats


def columns_for(card: Card, referee: Card) -> list[int]:
    known = {name_key(name): column for column, name in enumerate(referee.classes)}
    if known.keys() != set(map(name_key, card.classes)):
        raise InputError(
            f"The referee has other classes ({listing(referee.classes)}) than the model "
            f"({listing(card.classes)}). Train one on the same data, with --auto."
        )
    return [known[name_key(name)] for name in card.classes]


def ask(referee: Model, card: Card, dataset: DomainDataset, found: Predictions) -> Opinion:
    answers = predict_rows(
        referee, dataset, found.rows, "Asking the referee", keep_probabilities=True
    )
    for failure in answers.failures:
        raise InputError(f"The referee cannot read {failure.path}: {failure.message}.")
    return Opinion(referee.card, answers.probabilities[:, columns_for(card, referee.card)])


def weigh(card: Card, opinion: Opinion, found: Predictions) -> tuple[Referee, list[str]]:
    """By the two models' mistakes on the validation images of the sources that they share."""
    other, notes, weight = opinion.card, [], 0.0
    pairs = [
        (own.validation.accuracy, theirs.validation.accuracy, own.validation.images)
        for name, own in card.sources.items()
        if own.validation and (theirs := other.sources.get(name)) and theirs.validation
    ]
    if not pairs:
        notes.append("The referee does not count, as it shares no source with the model.")
    else:
        *accuracies, images = np.array(pairs).T
        ours, its = (float(np.average(each, weights=images)) for each in accuracies)
        halvings = error_halvings(ours, its, int(images.sum()))
        weight = float(np.interp(halvings, [_LEAST_HALVINGS, _ENOUGH_HALVINGS], [0, 1]))
        if weight < 1:
            counts = f"counts {weight:.0%}" if weight else "does not count"
            notes.append(
                f"The referee {counts}: on the sources' {images.sum():,.0f} validation images "
                f"its accuracy is {its:.1%}, and the model's {ours:.1%}. "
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
        agreement=float((opinion.probabilities.argmax(axis=1) == found.predicted).mean()),
        confidence=float(opinion.probabilities.max(axis=1).mean()),
        independent=not related,
    ), notes


def _taught(teacher: Card, student: Card) -> bool:
    return any(record.identity == teacher.identity for record in student.teachers)
