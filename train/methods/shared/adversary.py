"""The parts of an adversary that learns in the classifier's own backward pass."""

from itertools import pairwise

from torch import Tensor, nn


def scale_gradient(values: Tensor, factor: float) -> Tensor:
    """The same values, through which the gradient passes times `factor`. Negative reverses it."""
    return values.detach() + factor * (values - values.detach())


def perceptron(*widths: int, dropout: float, dropout_from: int = 0) -> nn.Sequential:
    """Linear layers with ReLUs between them, and dropout from that hidden layer on."""
    layers = nn.Sequential(nn.Linear(widths[0], widths[1]))
    for number, sizes in enumerate(pairwise(widths[1:])):
        chance = dropout if number >= dropout_from else 0
        layers.extend([nn.ReLU(), nn.Dropout(chance), nn.Linear(*sizes)])
    return layers
