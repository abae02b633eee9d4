"""Logistic regression that is regularised towards a start, and tuned on held-out images."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from modekit.core.linear import calibrate, logits_of
from modekit.core.scores import Floats, Integers
from modekit.train.probe.folds import Fold

STRENGTHS = tuple(10.0 ** -np.arange(0, 6.1, 0.5))
_MOST_ITERATIONS = 200
_PATIENCE = 2
_LOGITS_AT_ONCE = 2**22


@dataclass(frozen=True)
class Labelled:
    """Features with their labels, and each one's weight in the loss."""

    features: Floats
    labels: Integers
    weights: Floats

    def __getitem__(self, which: Integers) -> "Labelled":
        return Labelled(self.features[which], self.labels[which], self.weights[which])


@dataclass(frozen=True)
class Tuned:
    """The best `start` and `strength`, with the calibrated logits on each fold's judged images."""

    start_name: str
    start: Floats
    strength: float
    temperature: float
    loss: float
    logits: list[Floats]


class Regression:
    """Minimises the mean cross-entropy plus `strength / 2` times the squared distance from a start.

    The distance is taken on features that are centred and scaled to a mean square length of 1, so
    that a strength means the same for every backbone.
    """

    def __init__(self, data: Labelled) -> None:
        self._data, self._weights = data, (data.weights / data.weights.sum()).astype(np.float32)
        self._mean = data.features.mean(axis=0)
        inputs = np.ones((len(data.labels), len(self._mean) + 1), np.float32)
        centred = np.subtract(data.features, self._mean, out=inputs[:, :-1])
        self._scale = float(np.sqrt(np.einsum("ij,ij->i", centred, centred).mean())) or 1.0
        centred /= self._scale
        self._inputs = inputs

    def path(self, start: Floats, strengths: Sequence[float]) -> Iterator[Floats]:
        """A head for each strength, each found from the one before."""
        offsets = logits_of(start, self._data.features)
        change = np.zeros(start.size)
        for strength in strengths:
            options = {"maxiter": _MOST_ITERATIONS, "ftol": 1e-5, "gtol": 1e-7}
            arguments = (offsets, strength)
            change = minimize(self._loss, change, arguments, "L-BFGS-B", True, options=options).x
            moved = change.reshape(start.shape)
            weights = moved[:-1] / self._scale
            yield (start + np.vstack([weights, moved[-1] - self._mean @ weights])).astype("f4")

    def _loss(self, flat: Floats, offsets: Floats, strength: float) -> tuple[float, Floats]:
        change = flat.reshape(-1, offsets.shape[1]).astype(np.float32)
        loss, gradient = strength / 2 * float(flat @ flat), strength * flat
        rows = max(1, _LOGITS_AT_ONCE // offsets.shape[1])
        for first in range(0, len(offsets), rows):
            part = slice(first, first + rows)
            inputs, weights = self._inputs[part], self._weights[part]
            own = np.arange(len(inputs)), self._data.labels[part]
            logs = log_softmax(offsets[part] + inputs @ change, axis=1)
            loss -= float(weights @ logs[own].astype(np.float64))
            errors = np.exp(np.maximum(logs, -50))  # subnormal numbers are slow to multiply
            errors[own] -= 1
            gradient += (inputs.T @ (errors * weights[:, None])).ravel()
        return loss, gradient


def tune(
    data: Labelled, folds: Sequence[Fold], starts: Mapping[str, Floats], strengths: Sequence[float]
) -> Tuned:
    """Of all starts and strengths, those with the least calibrated loss on the judged images.

    The strengths are tried from the first, until the loss has stopped falling.
    """
    regressions = [Regression(data[fold.fitted]) for fold in folds]
    judged = [data[fold.judged] for fold in folds]
    best = None
    for name, start in starts.items():
        losses = []
        paths = (regression.path(start, strengths) for regression in regressions)
        for strength, *heads in zip(strengths, *paths, strict=True):
            logits = [logits_of(h, each.features) for h, each in zip(heads, judged, strict=True)]
            temperature, loss = calibrate(logits, [each.labels for each in judged])
            if best is None or loss < best.loss:
                scaled = [values / temperature for values in logits]
                best = Tuned(name, start, strength, temperature, loss, scaled)
            losses.append(loss)
            if min(losses[-_PATIENCE:]) > 1.02 * min(losses):
                break
    assert best
    return best
