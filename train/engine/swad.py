"""SWAD (Cha et al., NeurIPS 2021): average every step's weights across the valley of the loss."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor, nn

from modekit.train.config.settings import SwadSettings
from modekit.train.models.classifier import Classifier, batch_norms


@dataclass(frozen=True)
class Valley:
    """The evaluations from `first` to `last`. Once `closed`, no later one can join."""

    first: int
    last: int
    closed: bool


def find_valley(losses: Sequence[float], settings: SwadSettings) -> Valley | None:
    starts = range(len(losses) - settings.window + 1)
    first = next((i for i in starts if losses[i] <= min(losses[i : i + settings.window])), None)
    if first is None:
        return None
    rim = (1 + settings.tolerance) * fmean(losses[first : first + settings.window])
    last = first
    for index in range(first + 1, len(losses)):
        if losses[index] <= rim:
            last = index
        elif index - last == settings.patience:
            return Valley(first, last, closed=True)
    return Valley(first, last, closed=False)


class Swad:
    """Segment i is the steps that lead up to evaluation i.

    It holds the sum of the weights over the segments known to be in the valley, and over each of
    the few that may yet turn out to be. A sum is one vector, whose last entry counts the steps.
    """

    def __init__(self, classifier: Classifier, settings: SwadSettings) -> None:
        self._classifier, self._settings = classifier, settings
        self._parameters = [p for p in classifier.parameters() if p.requires_grad]
        self._sizes = [parameter.numel() for parameter in self._parameters]
        self._running = self._parameters[0].new_zeros(sum(self._sizes) + 1)
        self._total = torch.zeros(len(self._running), dtype=torch.float64)
        self._undecided: dict[int, Tensor] = {}

    @torch.no_grad()
    def add_step(self) -> None:
        sums = self._running[:-1].split(self._sizes)
        for total, parameter in zip(sums, self._parameters, strict=True):
            total.view(parameter.shape).add_(parameter)
        self._running[-1] += 1

    def end_segment(self, losses: Sequence[float]) -> None:
        """`losses` are the validation losses of all evaluations, this one included."""
        self._undecided[len(losses) - 1] = self._running.to("cpu", copy=True)
        self._running.zero_()
        valley = find_valley(losses, self._settings)
        decided = valley.last if valley else len(losses) - self._settings.window
        for index in sorted(index for index in self._undecided if index <= decided):
            segment = self._undecided.pop(index)
            if valley and index >= valley.first:
                self._total += segment

    @torch.no_grad()
    def apply(self, images: Iterable[Tensor]) -> None:
        """Give the classifier the average, and batch-norm statistics measured on `images`.

        Where no segment was ended, that is the mean of all the steps that were added.
        """
        latest = self._undecided[max(self._undecided)] if self._undecided else self._running
        total = self._total if self._total[-1] else latest
        means = (total[:-1] / total[-1]).split(self._sizes)
        for parameter, mean in zip(self._parameters, means, strict=True):
            parameter.copy_(mean.view(parameter.shape))
        _measure_statistics(self._classifier.train(), images)

    def tensors(self) -> dict[str, Tensor]:
        segments = {str(index): segment for index, segment in self._undecided.items()}
        return {"running": self._running, "total": self._total, **segments}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self._running.copy_(tensors["running"])
        self._total = tensors["total"]
        self._undecided = {int(key): value for key, value in tensors.items() if key.isdigit()}


def _measure_statistics(network: nn.Module, images: Iterable[Tensor]) -> None:
    """Frozen batch norms keep theirs, which torch's own `update_bn` would reset."""
    momenta = {norm: norm.momentum for norm in batch_norms(network) if norm.training}
    if not momenta:
        return
    for norm in momenta:
        norm.reset_running_stats()
        norm.momentum = None  # a plain mean over the batches
    for batch in images:
        network(batch)
    for norm, momentum in momenta.items():
        norm.momentum = momentum
