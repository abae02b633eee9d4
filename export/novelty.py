"""A score for images of classes that the model lacks, and the threshold for flagging them."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from modekit.core.card import UnknownRule
from modekit.core.console import log
from modekit.core.errors import InputError
from modekit.core.model import Features, unit_rows
from modekit.core.scores import Floats, Integers
from modekit.train.runs.features import balanced_sample, features_of
from modekit.train.runs.images import RunImages
from modekit.train.runs.load import TrainedModel

_SHRINKAGE = 0.9
_LEAST_VARIANCE = 1e-12  # for classes of one image each
_TRAINING_IMAGES, _IMAGES_A_CLASS, _MOST_IMAGES = 2000, 10, 50_000
_FALSE_ALARMS = 0.05
_VALIDATION_IMAGES, _IMAGES_FLAGGED = 1000, 2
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
    model: TrainedModel, images: RunImages, false_alarms: float | None
) -> tuple[Novelty, UnknownRule]:
    """Without `false_alarms` it is 0.05, or the least that a smaller sample can assure."""
    count = min(max(_TRAINING_IMAGES, _IMAGES_A_CLASS * len(model.card.classes)), _MOST_IMAGES)
    training = balanced_sample(images, images.training, count)
    wanted = max(_VALIDATION_IMAGES, math.ceil(_IMAGES_FLAGGED / (false_alarms or _FALSE_ALARMS)))
    validation = balanced_sample(images, images.validation, min(wanted, len(images.validation)))
    fitted, known = (features_of(model.features, images, rows) for rows in (training, validation))
    labels = images.labels[training]
    novelty = Novelty(fitted, labels)
    held_out = [
        Novelty(fitted[others], labels[others]).scores(known[own])
        for others, own in _held_out_sources(images, training, validation)
    ]
    scores = np.concatenate(held_out) if held_out else novelty.scores(known)
    false_alarms = _assured(false_alarms, len(scores))
    if not held_out:
        log.warning(
            "No source can be held out, so the rule for unknown images is set on the validation "
            "images. At a new site it will flag more than %.0f%% of the known ones",
            100 * false_alarms,
        )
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


def _assured(share: float | None, images: int) -> float:
    """A further score is the highest of all with a chance of 1 / (images + 1), so none is lower."""
    least = math.ceil(10**6 / (images + 1)) / 10**6
    if share is not None and _flagged(images, share) < 1:
        raise InputError(
            f"--false-alarms {share:g} takes {math.ceil(1 / share) - 1} validation images, and "
            f"the run has {images} that can be scored. Give {least:g} or more."
        )
    if share is None and least > _FALSE_ALARMS:
        log.warning("With %d validation images, %.0f%% will be false alarms", images, 100 * least)
    return share or max(least, _FALSE_ALARMS)


def _flagged(images: int, share: float) -> int:
    return math.floor((images + 1) * share + 1e-9)


def _upper_quantile(scores: Floats, share: float) -> float:
    """What a further score exceeds with a chance of `share` at most."""
    return float(np.sort(scores)[-min(_flagged(len(scores), share), len(scores))])
