"""The models that compete, and the rule that chooses among them."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt
from statistics import fmean

_LEAST_TIE = 0.01  # the standard error leaves out how much one site differs from the next


@dataclass(frozen=True)
class Candidate:
    """A model that `train_auto` considered.

    Attributes:
        name: Its backbone for a head, and its method and backbone for a trained network.
        held_out_accuracy: The mean over the sources left out in turn. None if it was not judged.
        standard_error: Of that mean, from the number of images.
        bytes: The size of its weights in float32, which is about that of its ONNX file.
        images_per_second: In torch, on the device that trained it.
        chosen: Whether it is the run's model.
        note: Why it was not judged.
    """

    name: str
    held_out_accuracy: float | None = None
    standard_error: float | None = None
    bytes: int | None = None
    images_per_second: float | None = None
    chosen: bool = False
    note: str | None = None


def judged(
    name: str, accuracies: Sequence[float], counts: Sequence[int], size: int, rate: float
) -> Candidate:
    """From the accuracy on each fold, and each fold's number of images."""
    variances = (p * (1 - p) / count for p, count in zip(accuracies, counts, strict=True))
    return Candidate(name, fmean(accuracies), sqrt(sum(variances)) / len(counts), size, rate)


def accuracy(candidate: Candidate) -> float:
    return -1 if candidate.held_out_accuracy is None else candidate.held_out_accuracy


def bar_to_reach(candidates: Sequence[Candidate]) -> float:
    """The least accuracy that ties with the best: one standard error below it, or one point."""
    best = max(candidates, key=accuracy, default=Candidate(""))
    return accuracy(best) - max(_LEAST_TIE, best.standard_error or 0)


def choose(candidates: Sequence[Candidate]) -> tuple[Candidate, str]:
    """The smallest of those that tie with the best, and why in words."""
    best, bar = max(candidates, key=accuracy), bar_to_reach(candidates)
    tied = [each for each in candidates if accuracy(each) >= bar]
    winner = min(tied, key=lambda each: each.bytes or 0)
    if sum(each.held_out_accuracy is not None for each in candidates) == 1:
        return winner, "it is the only candidate that was judged"
    if len(tied) == 1:
        return winner, "it is the most accurate on held-out images"
    if winner is best:
        return winner, "it is the most accurate on held-out images, and no smaller one ties with it"
    return winner, f"it ties with the best, {best.name}, and is smaller"
