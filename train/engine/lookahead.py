"""A classifier on substitute weights, as meta-learning needs it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from modekit.train.hardware import distributed
from modekit.train.models.classifier import Classifier


class _Call(nn.Module):
    """`functional_call` only calls a module's `forward`, and this one calls any function."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        return function(inputs)


@dataclass(frozen=True)
class TrialNetwork:
    """Answers as `classifier` would with `weights`. Its batch-norm statistics stay as they are."""

    classifier: Classifier
    weights: dict[str, Tensor]

    def __call__(self, images: Tensor) -> Tensor:
        return self._call(self.classifier, images)

    def features(self, images: Tensor) -> Tensor:
        return self._call(self.classifier.features, images)

    def logits(self, features: Tensor) -> Tensor:
        return self._call(self.classifier.logits, features)

    def _call(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        buffers = {name: buffer.clone() for name, buffer in self.classifier.named_buffers()}
        state = {f"classifier.{name}": value for name, value in (buffers | self.weights).items()}
        return torch.func.functional_call(_Call(self.classifier), state, (function, inputs))


def trial_step(classifier: Classifier, loss: Tensor, lr: float, second_order: bool) -> TrialNetwork:
    """All processes step along their mean gradient. A second-order term is each one's own."""
    weights = {name: p for name, p in classifier.named_parameters() if p.requires_grad}
    own = torch.autograd.grad(
        loss,
        list(weights.values()),
        retain_graph=True,
        create_graph=second_order,
        materialize_grads=True,
    )
    means = [gradient.detach().clone() for gradient in own]
    distributed.average(means)
    if second_order:
        means = [mean + (part - part.detach()) for mean, part in zip(means, own, strict=True)]
    moved = {name: weights[name] - lr * mean for name, mean in zip(weights, means, strict=True)}
    return TrialNetwork(classifier, moved)
