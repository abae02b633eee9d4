"""A frozen classifier's features, through the cache that all runs share."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from modekit.core.card import Card
from modekit.core.images import Pixels
from modekit.core.model import Outputs, Probabilities
from modekit.train.data.augment import to_float
from modekit.train.data.vectors import VectorCache, Vectors
from modekit.train.hardware.cpu import OneDnnLinear
from modekit.train.hardware.devices import upload
from modekit.train.models.classifier import Classifier
from modekit.train.models.joined import Joined, Normalised, member_names

_CPU_BATCH = 8  # a larger one falls out of the processor's cache


def members(classifier: Classifier) -> list[Normalised]:
    """The backbone, or each of those that it joins."""
    if isinstance(classifier.backbone, Joined):
        return [each for each in classifier.backbone.members if isinstance(each, Normalised)]
    return [Normalised(classifier.backbone, classifier.mean, classifier.std)]


def feature_caches(
    classifier: Classifier, backbone: str, size: tuple[int, int], folder: Path | None
) -> list[VectorCache]:
    """One for each member. Features are computed in float32, whatever the hardware."""
    return [
        VectorCache(
            name,
            partial(encode, member.eval()),
            size,
            folder and folder / "features" / _fingerprint(member, size),
        )
        for name, member in zip(member_names(backbone), members(classifier), strict=True)
    ]


@torch.inference_mode()
def encode(member: Normalised, images: Pixels) -> Vectors:
    pixels = upload(images, member.mean.device)
    parts = pixels.split(_CPU_BATCH) if pixels.is_cpu else [pixels]
    with OneDnnLinear():
        return torch.cat([member(to_float(part)) for part in parts]).cpu().numpy()


def _fingerprint(network: nn.Module, size: tuple[int, int]) -> str:
    """Of the weights, the normalisation, and the kinds of layers, which tell activations apart."""
    kinds = sorted({type(module).__name__ for module in network.modules()})
    hashed = hashlib.blake2b(ascii([size, kinds]).encode(), digest_size=12)
    for name, tensor in sorted(network.state_dict().items()):
        hashed.update(name.encode())
        hashed.update(tensor.cpu().contiguous().numpy().data)
    return hashed.hexdigest()


@dataclass(frozen=True)
class CachedModel:
    """A `Model` that encodes no image twice: a linear head on cached features."""

    card: Card
    caches: Sequence[VectorCache]
    head: nn.Linear

    def probabilities(self, images: Pixels) -> Probabilities:
        return self.outputs(images).probabilities

    def outputs(self, images: Pixels) -> Outputs:
        features = np.hstack([cache(images) for cache in self.caches])
        return Outputs(self.answers(features), features)

    @torch.no_grad()
    def answers(self, features: Vectors) -> Probabilities:
        logits = self.head(upload(features, self.head.weight.device)) / self.card.temperature
        return logits.softmax(dim=1).cpu().numpy()
