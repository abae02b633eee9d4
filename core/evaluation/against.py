"""`evaluate --against`: a model beside another, on images that neither has seen."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from modekit.core.console import log
from modekit.core.data.copies import components
from modekit.core.data.dataset import DomainDataset, name_key
from modekit.core.errors import InputError, listing
from modekit.core.evaluation import paired
from modekit.core.evaluation.paired import Difference, Verdict
from modekit.core.lineage import Lineage, Mask
from modekit.core.model import Model
from modekit.core.predictions import Predictions, predict_rows
from modekit.core.scores import UNLABELLED, Integers

_RANKED: tuple[Verdict, ...] = ("worse", "better", "unclear", "same")
_FEWEST_IMAGES = 10


@dataclass(frozen=True)
class Disagreement:
    """An image on which the model `predicted` one class, and the `other` another."""

    path: str
    label: str
    predicted: str
    other: str


@dataclass(frozen=True)
class Against:
    """The `verdict` is the first of `worse`, `better`, `unclear` and `same` that any row has.

    `per_domain` is empty with one domain. `differing` begins with what only the other got right.
    """

    verdict: Verdict
    overall: Difference
    per_domain: dict[str, Difference]
    per_class: dict[str, Difference]
    differing: list[Disagreement]

    @property
    def rows(self) -> list[tuple[str, Difference]]:
        domains = [(f"domain {name}", row) for name, row in self.per_domain.items()]
        classes = [(f"class {name}", row) for name, row in self.per_class.items()]
        return [("all images", self.overall), *domains, *classes]

    @property
    def summary(self) -> str:
        def named(verdict: Verdict) -> str:
            return listing((name for name, row in self.rows if row.verdict == verdict), 5)

        clear = [f"{verdict} on {named(verdict)}" for verdict in _RANKED[:2] if named(verdict)]
        summary = (
            f"It is {', and '.join(clear)}." if clear else "It is not clearly worse or better."
        )
        if self.verdict != "worse" and named("unclear"):
            name, row = min(self.rows, key=lambda each: each[1].interval[0] + each[1].margin)
            loss = f"{-100 * row.interval[0]:.0f} points on {name}"
            return f"{summary} These images cannot rule out a loss of {loss}."
        return summary


def check_pair(model: Model, other: Model, dataset: DomainDataset) -> None:
    if not {*map(name_key, model.card.classes)} & {*map(name_key, other.card.classes)}:
        raise InputError(
            f"--against: the models have no class in common. One has {listing(model.card.classes)}"
            f", and the other {listing(other.card.classes)}."
        )
    for each, which in ((model, "The model"), (other, "The other model")):
        if named := list(filter(Lineage.of(each).has_name, dataset.domain_names)):
            log.warning(
                "%s learned from %s, and an ONNX file does not list those images. Any that are "
                "here inflate its score. Give runs, or newer images",
                *(which, listing(named)),
            )


def seen_by(models: Sequence[Model], found: Predictions) -> Mask:
    """Which images any of the models has seen with their labels. The first has read them."""
    return sum(map(Lineage.of, models), Lineage()).has_seen(found.keys, models[0].card.frame)


def compare(
    model: Model, other: Model, dataset: DomainDataset, found: Predictions, margin: float | None
) -> Against:
    """`found` are the model's answers on the unseen images of its own classes.

    Those of a class that only the other has are added, as the model's mistakes.
    """
    lacking = [dataset.labels_among(each.card.classes) == UNLABELLED for each in (model, other)]
    if len(rows := np.flatnonzero(lacking[0] & ~lacking[1])):
        more = predict_rows(model, dataset, rows, "Scoring the other's classes", decide=True)
        found = found.answers_only + more[~seen_by([model, other], more)]
    if len(found) < _FEWEST_IMAGES:
        raise InputError(
            f"{len(found)} images are too few to compare two models. Give {_FEWEST_IMAGES} or more."
        )
    theirs = predict_rows(other, dataset, found.rows, "Scoring the other model", decide=True)
    if theirs.failures:
        first = theirs.failures[0]
        raise InputError(f"The other model cannot read {first.path}: {first.message}.")
    labels, right = dataset.labels[found.rows], (found.correct, theirs.correct)
    domains = np.unique(found.domains).tolist()
    domains, classes = domains if len(domains) > 1 else [], np.unique(labels).tolist()
    wide, narrow = (paired.CLASS_MARGIN, paired.MARGIN) if margin is None else (margin, margin)
    parts = [(np.ones(len(found), bool), narrow)]
    parts += [(found.domains == domain, narrow) for domain in domains]
    parts += [(labels == label, wide) for label in classes]
    overall, *rest = every = paired.differences(*right, _units(dataset, found), parts)
    return Against(
        verdict=min((each.verdict for each in every), key=_RANKED.index),
        overall=overall,
        per_domain=dict(zip((dataset.domain_names[i] for i in domains), rest, strict=False)),
        per_class=dict(
            zip((dataset.classes[i] for i in classes), rest[len(domains) :], strict=True)
        ),
        differing=_differing(dataset, found, theirs, model.card.classes, other.card.classes),
    )


def _units(dataset: DomainDataset, found: Predictions) -> Integers:
    """A number for each image, which its copies and its group share."""
    firsts: dict[object, int] = {}
    groups = [dataset.entries[row].group or place for place, row in enumerate(found.rows)]
    keys = [*groups, *((digest,) for digest in found.keys["digest"].tolist())]
    places = np.tile(np.arange(len(found)), 2)
    linked = [firsts.setdefault(key, place) for key, place in zip(keys, places, strict=True)]
    return components(len(found), np.stack([places, np.array(linked)]))


def _differing(
    dataset: DomainDataset,
    ours: Predictions,
    theirs: Predictions,
    our_classes: Sequence[str],
    their_classes: Sequence[str],
) -> list[Disagreement]:
    order = np.argsort(ours.correct.astype(int) - theirs.correct, kind="stable")
    pairs = ((i, our_classes[ours.predicted[i]], their_classes[theirs.predicted[i]]) for i in order)
    return [
        Disagreement(dataset.path(row := ours.rows[i]), dataset.classes[dataset.labels[row]], a, b)
        for i, a, b in pairs
        if name_key(a) != name_key(b)
    ]
