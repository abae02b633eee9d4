"""Measuring a classifier on the sources' validation images."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from modekit.core.linear import calibrate
from modekit.core.predictions import Predictions
from modekit.core.scores import Integers, group_accuracies
from modekit.train.data.examples import Batch, Examples, Loader
from modekit.train.engine.state import require_finite
from modekit.train.hardware import distributed
from modekit.train.models.classifier import Classifier
from modekit.train.models.folding import folded_for_eval

Scores = dict[str, float]


class Validation:
    def __init__(self, examples: Examples, batch_size: int, device: torch.device) -> None:
        self.labels, self._domains = torch.from_numpy(examples.labels), examples.domains
        self._loader, self._batch_size = Loader(examples, device), batch_size

    def evaluate(self, classifier: Classifier) -> Scores:
        """The scores on all the images, of which each process computes a part."""
        if not len(self.labels):
            return {}
        parts = np.array_split(np.arange(len(self.labels)), distributed.world_size())
        own = self.logits(classifier, parts[distributed.rank()])
        logits = torch.cat(distributed.all_gather(own))
        require_finite(bool(logits.isfinite().all()))
        return self.scores(logits)

    @torch.no_grad()
    def logits(self, classifier: Classifier, positions: Integers | None = None) -> Tensor:
        none = torch.empty(0, classifier.head.out_features)
        with folded_for_eval(classifier):
            batches = self._loader.in_order(self._batch_size, positions)
            return torch.cat([none, *(classifier(batch.images).cpu() for batch in batches)])

    def shuffled(self) -> Iterator[Batch]:
        order = np.random.default_rng(0).permutation(len(self.labels))
        return self._loader.in_order(self._batch_size, order)

    def predictions(self, logits: Tensor) -> Predictions:
        return Predictions.of(logits.softmax(dim=1).numpy(), self.labels.numpy(), self._domains)

    def scores(self, logits: Tensor) -> Scores:
        found = self.predictions(logits)
        by_class = group_accuracies(found.correct, found.labels)
        by_domain = group_accuracies(found.correct, found.domains)
        return {
            "validation_loss": F.cross_entropy(logits, self.labels).item(),
            "validation_accuracy": found.accuracy,
            "validation_balanced_accuracy": float(by_class.mean()),
            "validation_mean_domain": float(by_domain.mean()),
            "validation_worst_domain": float(by_domain.min()),
        }


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    return calibrate([logits.cpu().double().numpy()], [labels.cpu().numpy()], (0.2, 20))[0]
