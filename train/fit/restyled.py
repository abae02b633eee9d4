"""The model's answers on restyled validation images, which calibrate its diagnosis of a site."""

from collections.abc import Iterator

import numpy as np
import torch

from modekit.core.card import Card, Packed, Restyled
from modekit.core.predictions import Predictions
from modekit.core.profile import validation_record
from modekit.core.signature import signatures
from modekit.train.data.augment import to_pixels
from modekit.train.data.examples import Batch
from modekit.train.hardware.seeds import forked_rng
from modekit.train.models.classifier import Classifier
from modekit.train.models.folding import folded_for_eval
from modekit.train.styles.families.registry import DEFAULT_FAMILIES, build_families

_IMAGES, _LEAST_IMAGES, _BATCH = 128, 50, 16


@torch.no_grad()
def with_restyled(card: Card, classifier: Classifier, validation: Iterator[Batch]) -> Card:
    """Each of MODE-X's default families restyles the same images, at its full strength."""
    batches: list[Batch] = []
    while sum(len(each.labels) for each in batches) < _IMAGES and (batch := next(validation, None)):
        batches.append(batch)
    images = torch.cat([batch.images for batch in batches])[:_IMAGES]
    if len(images) < _LEAST_IMAGES:
        return card.model_copy(update={"restyled": {}})
    labels = torch.cat([batch.labels for batch in batches])[:_IMAGES].cpu().numpy()
    found = {}
    with forked_rng(), folded_for_eval(classifier):
        torch.manual_seed(0)
        for name, family in build_families(DEFAULT_FAMILIES, card.size).items():
            family.to(images.device)
            views = [
                family(part, part.new_ones(len(part), 1, 1, 1), part.roll(1, dims=0)).clamp(0, 1)
                for part in images.split(_BATCH)
            ]
            logits = torch.cat([classifier(view) for view in views]) / card.temperature
            answers = Predictions.of(logits.softmax(dim=1).cpu().numpy(), labels)
            styles = np.concatenate([signatures(to_pixels(view)) for view in views])
            signature = Packed.of(np.median(styles, axis=0)[None], "<f4")
            found[name] = Restyled(signature=signature, answers=validation_record(answers, _IMAGES))
    return card.model_copy(update={"restyled": found})
