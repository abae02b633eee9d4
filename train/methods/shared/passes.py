"""The pass over all training images that some methods take before an epoch."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from modekit.train.data.examples import Batch
from modekit.train.models.classifier import Classifier
from modekit.train.models.folding import folded_for_eval


class Embedded(NamedTuple):
    rows: Tensor
    labels: Tensor
    domains: Tensor
    vectors: Tensor


@torch.no_grad()
def embed_all(
    network: Classifier, embed: Callable[[Tensor], Tensor], batches: Iterator[Batch]
) -> Embedded:
    """A vector for each image, while the `network` that `embed` calls is in evaluation mode."""
    with folded_for_eval(network):
        parts = [(b.rows, b.labels, b.domains, embed(b.images)) for b in batches]
    return Embedded(*map(torch.cat, zip(*parts, strict=True)))
