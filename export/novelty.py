"""A score for images of classes that the model lacks, and the threshold for flagging them."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from modekit.core.card import UnknownRule
from modekit.core.console import log
from modekit.core.model import Features, unit_rows
from modekit.core.scores import Floats, Integers
from modekit.train.runs.features import balanced_sample, features_of
from modekit.train.runs.images import RunImages
from modekit.train.runs.load import TrainedModel

_SHRINKAGE = 0.9
_LEAST_VARIANCE = 1e-12  # for classes of one image each
_TRAINING_IMAGES, _IMAGES_A_CLASS, _MOST_IMAGES = 2000, 10, 50_000
_VALIDATION_IMAGES = 1000
_MOST_FOLDS = 5


class Novelty(nn.Module):
    """The Mahalanobis distance from unit features to the nearest class mean.

    The classes share one covariance, which is shrunk towards a multiple of the identity. The
    distance keeps the features' scale, so that it compares between fits to different sources.
    """

    def __init__(self, features: Features, labels: Integers) -> None:
        super().__init__()
        unit = unit_rows(features).astype(float)
        classes, index = np.unique(labels, return_inverse=True)
        means = np.stack([unit[labels == label].mean(axis=0) for label in classes])
        residuals, centre = unit - means[index], unit.mean(axis=0)
        variances, axes = np.linalg.eigh(residuals.T @ residuals / len(unit))
        relative = variances / max(variances.mean(), _LEAST_VARIANCE)
        whitening = axes / np.sqrt(_SHRINKAGE + (1 - _SHRINKAGE) * relative)
        means = (means - centre) @ whitening
        # With their biases both become Gemm nodes, which int8 leaves in float32.
        self.whiten = _linear(whitening.T, -centre @ whitening)
        self.nearness = _linear(means, -(means**2).sum(axis=1) / 2)

    def forward(self, features: Tensor) -> Tensor:
        whitened = self.whiten(F.normalize(features))
        nearest = F.embedding(self.nearness(whitened).argmax(dim=1), self.nearness.weight)
        return torch.linalg.vector_norm(whitened - nearest, dim=1, keepdim=True)

    def scores(self, features: Features) -> Floats:
        return self(torch.from_numpy(features))[:, 0].numpy()


def _linear(weight: Floats, bias: Floats) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), device="meta").to_empty(device="cpu")
    layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    return layer.requires_grad_(False)


def fit_novelty(
    model: TrainedModel, images: RunImages, false_alarms: float
) -> tuple[Novelty, UnknownRule]:
    count = min(max(_TRAINING_IMAGES, _IMAGES_A_CLASS * len(model.card.classes)), _MOST_IMAGES)
    training = balanced_sample(images, images.training, count)
    validation = balanced_sample(images, images.validation, _VALIDATION_IMAGES)
    fitted, known = (features_of(model.features, images, rows) for rows in (training, validation))
    labels = images.labels[training]
    novelty = Novelty(fitted, labels)
    held_out = [
        Novelty(fitted[others], labels[others]).scores(known[own])
        for others, own in _held_out_sources(images, training, validation)
    ]
    if not held_out:
        log.warning(
            "No source can be held out, so the rule for unknown images is set on the validation "
            "images. At a new site it will flag more than %.0f%% of the known ones",
            100 * false_alarms,
        )
    scores = np.concatenate(held_out) if held_out else novelty.scores(known)
    return novelty, UnknownRule(
        threshold=_upper_quantile(scores, false_alarms),
        false_alarms=false_alarms,
        set_on="held-out sources" if held_out else "validation images",
    )


def _held_out_sources(
    images: RunImages, training: Integers, validation: Integers
) -> Iterator[tuple[Integers, Integers]]:
    """For each group of sources, the others' images, and its own of the classes that they have."""
    folds = np.unique(images.domains, return_inverse=True)[1] % _MOST_FOLDS
    for fold in np.unique(folds[validation]):
        others = np.flatnonzero(folds[training] != fold)
        shared = np.isin(images.labels[validation], images.labels[training[others]])
        if len(own := np.flatnonzero(shared & (folds[validation] == fold))):
            yield others, own


def _upper_quantile(scores: Floats, share: float) -> float:
    """What a further score exceeds with a chance of `share` at most, given enough of them."""
    rank = math.ceil((len(scores) + 1) * (1 - share))
    return float(np.sort(scores)[min(rank, len(scores)) - 1])
