"""Fitting the head before the first step (Kumar et al., ICLR 2022).

The gradients of a random head would distort the pretrained features before they are of use.
"""

import numpy as np
import torch
from torch import nn

from modekit.core.linear import one_hot, ridge
from modekit.train.data.batches import Batches
from modekit.train.models.classifier import Classifier
from modekit.train.models.head import set_head

_IMAGES, _IMAGES_A_CLASS, _MOST_IMAGES = 512, 16, 4096
_RIDGE = 4  # for each image, on features of unit variance
_LOGIT_SCALE = 4


@torch.no_grad()
def fit_head(classifier: Classifier, batches: Batches) -> None:
    """A ridge regression on the first batches. A method's own kind of head stays as it is."""
    head, classes = classifier.head, batches.classes
    if type(head) is not nn.Linear or head.bias is None or head.out_features != classes:
        return
    count = min(max(_IMAGES, _IMAGES_A_CLASS * classes), _MOST_IMAGES) // batches.size
    features, labels = [], []
    for step in range(max(1, min(count, 2 * batches.steps_per_epoch))):
        batch = batches[step]
        features.append(classifier.features(batch.images).cpu())
        labels.append(batch.labels.cpu())
    inputs = torch.cat(features).double().numpy()
    targets = one_hot(torch.cat(labels).numpy(), classes)
    if inputs.shape[1:] != (head.in_features,):
        return
    inputs = inputs - (mean := inputs.mean(axis=0))
    penalty = _RIDGE * len(inputs) * max(np.square(inputs).mean(), 1e-12)
    weights = _LOGIT_SCALE * ridge(inputs, targets, penalty)
    set_head(head, np.vstack([weights, -mean @ weights]))
