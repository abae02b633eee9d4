"""Linear heads in NumPy. A head is `[width + 1, classes]`, with the bias as its last row."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from modekit.core.scores import Floats, Integers


def logits_of(head: Floats, features: Floats) -> Floats:
    return features @ head[:-1] + head[-1]


def one_hot(labels: Integers, classes: int) -> Floats:
    return (labels[:, None] == np.arange(classes)).astype(np.float32)


def ridge(inputs: Floats, targets: Floats, penalty: float) -> Floats:
    """The weights of a ridge regression without a bias, from the smaller of its two systems."""
    rows, width = (inputs := inputs.astype(float)).shape
    if rows < width:
        return inputs.T @ np.linalg.solve(inputs @ inputs.T + penalty * np.eye(rows), targets)
    return np.linalg.solve(inputs.T @ inputs + penalty * np.eye(width), inputs.T @ targets)


def calibrate(
    logits: Sequence[Floats], labels: Sequence[Integers], bounds: Sequence[float] = (1e-3, 1e2)
) -> tuple[float, float]:
    """The temperature with the least mean loss over the folds, and that loss.

    The labels are smoothed by one image's worth, so that no mistakes do not mean certainty.
    """
    smoothing = 1 / (1 + sum(map(len, labels)))

    def loss(log_temperature: float) -> float:
        total = 0.0
        for values, right in zip(logits, labels, strict=True):
            logs = log_softmax(values / np.exp(log_temperature), axis=1)
            own = logs[np.arange(len(right)), right].mean()
            total -= (1 - smoothing) * own + smoothing * logs.mean()
        return total / len(labels)

    best = minimize_scalar(loss, bounds=np.log(bounds), options={"xatol": 1e-3})
    return float(np.exp(best.x)), float(best.fun)
