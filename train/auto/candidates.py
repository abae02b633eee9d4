"""The models that compete, and the rule that chooses among them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import sqrt
from statistics import fmean

import numpy as np

from modekit.core.scores import Floats, Integers
from modekit.train.probe.fit import accuracies
from modekit.train.probe.folds import Fold

POOR = 0.8  # a held-out accuracy below which a new site needs labels
_LEAST_TIE = 0.01  # the standard error leaves out how much one site differs from the next
_VALIDATION_TIE = 0.1


@dataclass(frozen=True)
class Candidate:
    """A model that `train_auto` considered. Its accuracies are balanced over the classes.

    Attributes:
        name: Its backbone for a head, and its method and backbone for a trained network.
        held_out_accuracy: The mean over the sources left out in turn. None if it was not judged,
            or if no source can be left out.
        standard_error: Of its score, from the number of images.
        bytes: The size of its weights in float32, which is about that of its ONNX file.
        images_per_second: In torch, on the device that trained it.
        chosen: Whether it is the run's model.
        note: Why it was not judged.
        held_out: The accuracy on each source, or group of sources, that was left out.
        validation_accuracy: What it is judged by where no source can be left out.
        parts: For an average, the candidates that it joins.
    """

    name: str
    held_out_accuracy: float | None = None
    standard_error: float | None = None
    bytes: int | None = None
    images_per_second: float | None = None
    chosen: bool = False
    note: str | None = None
    held_out: dict[str, float] = field(default_factory=dict)
    validation_accuracy: float | None = None
    parts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Judges:
    """The `rows` of the sources that judge all candidates, in `folds` with `names` and `labels`."""

    rows: Integers
    folds: list[Fold]
    names: list[str]
    labels: list[Integers]

    def candidate(self, name: str, logits: Sequence[Floats], size: int, rate: float) -> Candidate:
        """From its logits in each fold."""
        scores, variances = accuracies(logits, self.labels), []
        for values, right in zip(logits, self.labels, strict=True):
            hits = [values[right == label].argmax(axis=1) == label for label in np.unique(right)]
            variances.append(sum(each.var() / len(each) for each in hits) / len(hits) ** 2)
        error = sqrt(sum(variances)) / len(scores)
        if not self.folds[0].held_out:
            return Candidate(name, None, error, size, rate, validation_accuracy=scores[0])
        by_source = dict(zip(self.names, scores, strict=True))
        return Candidate(name, fmean(scores), error, size, rate, held_out=by_source)


def accuracy(candidate: Candidate) -> float:
    scores = candidate.held_out_accuracy, candidate.validation_accuracy
    return next((score for score in scores if score is not None), -1)


def choose(candidates: Sequence[Candidate]) -> tuple[Candidate, str]:
    """The winner, and why in words.

    It is the smallest that ties with the best. Validation images cannot tell what holds at a new
    site, so without held-out sources it is the average: a head and a network fail at different
    sites.
    """
    best = max(candidates, key=accuracy)
    if sum(accuracy(each) >= 0 for each in candidates) == 1:
        return best, "it is the only candidate that was judged"
    held_out = best.held_out_accuracy is not None
    if not held_out:
        for each in candidates:
            if each.parts and accuracy(best) - accuracy(each) <= _VALIDATION_TIE:
                return each, "with one source, validation cannot tell which holds at a new site"
    bar = accuracy(best) - max(_LEAST_TIE, best.standard_error or 0)
    winner = min((each for each in candidates if accuracy(each) >= bar), key=lambda c: c.bytes or 0)
    if winner is best:
        images = "held-out sources" if held_out else "the validation images"
        return winner, f"it is the most accurate on {images}, and no smaller one ties with it"
    return winner, f"it ties with the best, {best.name}, and is smaller"
