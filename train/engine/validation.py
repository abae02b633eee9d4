"""Measuring a classifier on the sources' validation images."""

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn import functional as F

from modekit.core.scores import Integers, group_accuracies
from modekit.train import distributed
from modekit.train.data.augment import to_float
from modekit.train.data.sources import Sources
from modekit.train.models.classifier import Classifier
from modekit.train.models.frozen import frozen
from modekit.train.settings import Selection

_SELECTS_BY = {
    "accuracy": "validation_accuracy",
    "balanced-accuracy": "validation_balanced_accuracy",
    "mean-domain": "validation_mean_domain",
    "worst-domain": "validation_worst_domain",
    "last": "step",
}


@torch.no_grad()
def logits_of(classifier: Classifier, sources: Sources, rows: Integers, batch_size: int) -> Tensor:
    device, none = classifier.mean.device, torch.empty(0, classifier.head.out_features)
    with frozen(classifier):
        parts = (rows[start : start + batch_size] for start in range(0, len(rows), batch_size))
        pixels = (torch.from_numpy(sources.pixels(part)).to(device) for part in parts)
        return torch.cat([none, *(classifier(to_float(batch)).cpu() for batch in pixels)])


def shared_logits(classifier: Classifier, sources: Sources, batch_size: int) -> Tensor:
    """The logits of all validation images, of which each process computes a part."""
    rows = np.array_split(sources.validation, distributed.size())[distributed.rank()]
    return torch.cat(distributed.everyones(logits_of(classifier, sources, rows, batch_size)))


def validation_scores(logits: Tensor, sources: Sources) -> dict[str, float]:
    labels = sources.dataset.labels[sources.validation]
    domains = sources.dataset.domains[sources.validation]
    correct = logits.argmax(dim=1).numpy() == labels
    return {
        "validation_loss": F.cross_entropy(logits, torch.from_numpy(labels)).item(),
        "validation_accuracy": float(correct.mean()),
        "validation_balanced_accuracy": float(group_accuracies(correct, labels).mean()),
        "validation_mean_domain": float(group_accuracies(correct, domains).mean()),
        "validation_worst_domain": float(group_accuracies(correct, domains).min()),
    }


def selection_score(row: dict[str, float], select_by: Selection) -> float:
    return row[_SELECTS_BY[select_by]]


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """The divisor of the logits that minimises the cross-entropy, between 0.2 and 20.

    The labels are smoothed by one image's worth, as in Platt scaling. Without that, a validation
    set with no mistake would drive every confidence to 1.
    """

    def cross_entropy(log_temperature: float) -> float:
        scaled = logits.double() / np.exp(log_temperature)
        return F.cross_entropy(scaled, labels, label_smoothing=1 / (len(labels) + 1)).item()

    return float(np.exp(minimize_scalar(cross_entropy, bounds=np.log([0.2, 20])).x))
