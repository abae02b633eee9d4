"""The figures about the sources that a card carries, for judging a new site without them."""

import numpy as np

from modekit.core.card import Card, Packed, Validation
from modekit.core.model import Probabilities
from modekit.core.scores import Integers

_TOP_CLASSES = 5


def sample_size(sources: int) -> int:
    """The images kept of each source: fewer where sources are many, so a card stays under 1 MB."""
    return max(50, min(500, 4000 // sources))


def with_validation(
    card: Card, probabilities: Probabilities, labels: Integers, domains: Integers
) -> Card:
    """The card, with the figures of the model that gave these probabilities."""
    correct = probabilities.argmax(axis=1) == labels
    sources = {}
    for domain, (name, source) in enumerate(card.sources.items()):
        rows = np.flatnonzero(domains == domain)
        validation = None
        if len(rows):
            kept = np.random.default_rng(0).permutation(rows)[: sample_size(len(card.sources))]
            top = np.argsort(-probabilities[kept], axis=1, kind="stable")[:, :_TOP_CLASSES]
            validation = Validation(
                images=len(rows),
                accuracy=float(correct[rows].mean()),
                labels=Packed.of(labels[kept], "<u2"),
                top_classes=Packed.of(top, "<u2"),
                top_probabilities=Packed.of(np.take_along_axis(probabilities[kept], top, 1), "<f4"),
            )
        sources[name] = source.model_copy(update={"validation": validation})
    accuracy = float(correct.mean())
    return card.model_copy(update={"sources": sources, "validation_accuracy": accuracy})
