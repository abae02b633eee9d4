"""The figures about the sources that a card carries, for judging a new site without them."""

import numpy as np

from modekit.core.card import Card, Packed, Validation
from modekit.core.predictions import Predictions

_TOP_CLASSES = 5


def sample_size(sources: int) -> int:
    """The images kept of each source: fewer where sources are many, so a card stays under 1 MB."""
    return max(50, min(500, 4000 // sources))


def with_validation(card: Card, predictions: Predictions) -> Card:
    """The card, with the figures of the model that gave these answers on the validation images."""
    sources = {}
    for domain, (name, source) in enumerate(card.sources.items()):
        own = predictions[predictions.domains == domain]
        validation = validation_record(own, sample_size(len(card.sources))) if own else None
        sources[name] = source.model_copy(update={"validation": validation})
    return card.model_copy(update={"sources": sources, "validation_accuracy": predictions.accuracy})


def validation_record(predictions: Predictions, size: int) -> Validation:
    kept = predictions[np.random.default_rng(0).permutation(len(predictions))[:size]]
    top = np.argsort(-kept.probabilities, axis=1, kind="stable")[:, :_TOP_CLASSES]
    return Validation(
        images=len(predictions),
        accuracy=predictions.accuracy,
        labels=Packed.of(kept.labels, "<u2"),
        top_classes=Packed.of(top, "<u2"),
        top_probabilities=Packed.of(np.take_along_axis(kept.probabilities, top, 1), "<f4"),
    )
