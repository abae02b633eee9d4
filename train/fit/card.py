"""The model card of a run."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from modekit.core.card import Card, Packed, Source
from modekit.core.images import typical_size
from modekit.core.predictions import Predictions
from modekit.core.profile import sample_size, with_validation
from modekit.core.signature import signatures
from modekit.train.config.plugins import short_name
from modekit.train.config.settings import Settings
from modekit.train.data.sources import Sources
from modekit.train.engine.training import Training
from modekit.train.engine.validation import fit_temperature
from modekit.train.models.backbones import pretrained_weights


def bare_card(settings: Settings, sources: Sources) -> Card:
    """What the model takes and returns, without what it has seen."""
    return Card(
        classes=sources.dataset.classes,
        size=sources.frame.size,
        fit=sources.frame.fit,
        pixel_range=sources.frame.pixel_range,
        interpolation=sources.frame.interpolation,
        method=short_name(settings.method),
        backbone=settings.backbone,
    )


def make_card(training: Training, sources: Sources, logits: Tensor) -> Card:
    """`logits` are the kept checkpoint's, on the validation images."""
    learned = training.method.learned_domain_weights()
    weights = training.batches.sampler.domain_weights if learned is None else learned
    temperature = fit_temperature(logits, training.validation.labels)
    validation = training.validation.predictions(logits / temperature)
    return full_card(training.settings, sources, weights, temperature, validation)


def full_card(
    settings: Settings,
    sources: Sources,
    weights: NDArray[Any] | Tensor,
    temperature: float,
    validation: Predictions,
) -> Card:
    """`weights` are the sources' shares in the loss."""
    dataset, described = sources.dataset, {}
    for domain, name in enumerate(dataset.domain_names):
        rows = sources.training[dataset.domains[sources.training] == domain]
        labels, counts = np.unique(dataset.labels[rows], return_counts=True)
        sample = np.random.default_rng(0).permutation(np.flatnonzero(dataset.domains == domain))
        sample = sample[: sample_size(len(dataset.domain_names))]
        described[name] = Source(
            images=len(rows),
            weight=float(weights[domain]),
            class_counts=dict(zip(labels.tolist(), counts.tolist(), strict=True)),
            signatures=Packed.of(signatures(sources.pixels[sample]), "<f2"),
            file_size=typical_size(map(dataset.path, sample)),
        )
    pretrained = () if settings.init else pretrained_weights(settings.backbone, settings.model)
    seen = {"temperature": temperature, "sources": described, "pretrained": pretrained}
    card = bare_card(settings, sources).model_copy(update=seen)
    return with_validation(card, validation)
