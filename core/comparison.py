"""How a second model, a referee or a teacher, compares with a model on its sources."""

from dataclasses import dataclass
from math import log2
from pathlib import Path

import numpy as np

from modekit.core.card import Card
from modekit.core.data.dataset import DomainDataset, Entry, name_key
from modekit.core.errors import InputError, listing
from modekit.core.files import StrPath
from modekit.core.lineage import Lineage, Use
from modekit.core.loading import keys_of
from modekit.core.model import Model
from modekit.core.predictions import predict_rows
from modekit.core.run import Run, run_of

_MOST_IMAGES = 1000
_UNTRUSTED, _TRUSTED = 0.7, 0.8  # of the way from a guess to no mistakes


@dataclass(frozen=True)
class Comparison:
    """The model's `accuracy` and the `other`'s. Neither learned the `images` that score it."""

    accuracy: float
    other: float
    images: int

    @property
    def halvings(self) -> float:
        """How often the model's mistakes must be halved to give the other's. It may be negative.

        Each gets two more mistakes, so that a few decide nothing.
        """
        own, other = ((1 - each) * self.images + 2 for each in (self.accuracy, self.other))
        return log2(own / other)


def held_out_accuracy(model: Model) -> float | None:
    """The accuracy of models made like this one, on sources that they had not learned."""
    card, run = model.card, run_of(model)
    if card.held_out_accuracy is not None or not run or len(card.sources) < 2 or card.adapted:
        return card.held_out_accuracy
    if run.manifest().settings.get("init"):  # the parent has seen the sources
        return None
    found = run.read(Run.RESULT, dict).get("held_out_accuracy") if run.finished else None
    return None if found is None else float(found)


def trust(model: Model) -> float:
    """How far a referee or a teacher can be believed at a new site, from 0 to 1.

    Validation tells nothing of that, so one that was never scored on a held-out source gets 0.
    """
    if (accuracy := held_out_accuracy(model)) is None:
        return 0.0
    guess = 1 / len(model.card.classes)
    return float(np.interp((accuracy - guess) / (1 - guess), [_UNTRUSTED, _TRUSTED], [0, 1]))


def columns_for(classes: tuple[str, ...], other: Card, role: str) -> list[int]:
    """Where the other model has each of these classes."""
    known = {name_key(name): column for column, name in enumerate(other.classes)}
    if lacking := [name for name in classes if name_key(name) not in known]:
        raise InputError(
            f"The {role} lacks the classes {listing(lacking)}. It has: {listing(other.classes)}. "
            "Train one on the same data, with --auto."
        )
    return [known[name_key(name)] for name in classes]


def compare(model: Model, other: Model, data: StrPath | None = None) -> Comparison | None:
    """A run's validation images score both, without those that the other model learned.

    The cards have the scores if both validated on the same images. They also stand in where no
    image is left, or where an ONNX file may have learned any: then each model has the accuracy on
    its own validation images of the shared sources. None if there is no such source either.
    """
    pairs = [
        (own.validation.accuracy, theirs.validation.accuracy, own.validation.images)
        for name, own in model.card.sources.items()
        if own.validation and (theirs := other.card.sources.get(name)) and theirs.validation
    ]
    run, other_run = run_of(model), run_of(other)
    scored = run and not (_validated_alike(run, other_run) if other_run else pairs)
    if run and scored and (images := _unlearned(run, model, other, data)):
        rows = np.arange(len(images))
        ours, its = (predict_rows(each, images, rows, "Comparing") for each in (model, other))
        return Comparison(ours.accuracy, float(its.correct.mean()), len(ours))
    if not pairs:
        return None
    *accuracies, counts = np.array(pairs).T
    accuracy, of_other = np.average(accuracies, axis=1, weights=counts).tolist()
    return Comparison(accuracy, of_other, int(counts.sum()))


def _validated_alike(run: Run, other: Run) -> bool:
    splits = run.split(), other.split()
    ours, its = ({split.ids[row] for row in split.validation if split.ids} for split in splits)
    return bool(ours) and ours == its


def _unlearned(run: Run, model: Model, other: Model, data: StrPath | None) -> DomainDataset | None:
    split, frame = run.split(), model.card.frame
    rows = np.random.default_rng(0).permutation(split.validation)[:_MOST_IMAGES]
    keys = keys_of(run.paths([split.files[row] for row in rows], data), frame)
    learned = (Lineage.of(model) + Lineage.of(other)).has_seen(keys, frame, Use.LEARNED)
    entries = [
        Entry(path, split.classes[split.labels[row]], "")
        for path, row, kept in zip(
            keys["path"], rows, ~learned & (keys["digest"] != 0), strict=True
        )
        if kept
    ]
    return DomainDataset.of(Path(), "", entries) if entries else None
