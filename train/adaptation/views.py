"""The networks whose features the cheap remedies work on."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from modekit.core.console import Bar
from modekit.core.images import Pixels
from modekit.core.model import Features, Model, outputs_of
from modekit.train.adaptation.refit import SHARE
from modekit.train.adaptation.site import SiteImages
from modekit.train.methods.registry import PROBE
from modekit.train.models.backbones import is_transformer
from modekit.train.models.classifier import batch_norms
from modekit.train.runs.load import TrainedModel

MEASURED_IMAGES = 128  # of the site, and of the sources

_BATCH = 32


def suits_centring(model: TrainedModel) -> bool:
    return model.card.method == PROBE or is_transformer(model.method.classifier.backbone)


def site_features(model: Model, site: SiteImages) -> Features:
    """A row for each of the site's `rows`."""
    parts = []
    with Bar("Encoding the site", len(site.rows)) as bar:
        for some in np.array_split(site.rows, -(-len(site.rows) // _BATCH)):
            parts.append(np.asarray(outputs_of(model, site.shard.pixels[some]).features))
            bar.advance(len(some))
    return np.concatenate(parts)


@torch.no_grad()
def normalised(parent: TrainedModel, site: Pixels, sources: Pixels) -> TrainedModel | None:
    """A copy whose batch norms see the site nearly as they saw the sources, if it has any.

    After Li et al. (2016), who replace the statistics. Here they move by the difference between
    the two samples, which also holds where they were frozen, and never were the sources'.
    """
    if not any(each.track_running_stats for each in batch_norms(parent.method.classifier.backbone)):
        return None
    model = replace(parent, method=deepcopy(parent.method))
    classifier, usual = model.method.classifier, dict[nn.Module, tuple[Tensor, Tensor]]()

    def measure(norm: Any, inputs: tuple[Tensor, ...]) -> None:
        variance, mean = torch.var_mean(inputs[0], [0, *range(2, inputs[0].ndim)])
        usual_variance, usual_mean = usual.setdefault(norm, (variance, mean))
        ratio = (usual_variance.lerp(variance, SHARE) + norm.eps) / (usual_variance + norm.eps)
        moved = usual_mean.lerp(mean, SHARE) + (norm.running_mean - usual_mean) * ratio.sqrt()
        norm.running_mean.copy_(moved)
        norm.running_var.mul_(ratio)

    norms = (each for each in batch_norms(classifier.backbone) if each.track_running_stats)
    hooks = [norm.register_forward_pre_hook(measure) for norm in norms]
    for images in (sources, site):  # the first pass only measures, as it differs from nothing
        classifier.features(model.tensor(images))
    for hook in hooks:
        hook.remove()
    return model
