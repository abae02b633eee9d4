"""How well simple features tell two sets of images apart."""

import numpy as np

from modekit.core.scores import Floats, Integers
from modekit.train.data.sources import Sources

_LEAST_IMAGES, _MOST_CLASSES = 12, 25


def class_samples(sources: Sources, most: int) -> dict[str, Integers]:
    """Up to `most` training rows of each of the largest classes, unless it has too few."""
    rows = sources.training_by_id
    labels = sources.dataset.labels[rows]
    sizes = np.bincount(labels)
    largest = np.argsort(-sizes, kind="stable")[:_MOST_CLASSES]
    return {
        sources.dataset.classes[label]: rows[labels == label][:most]
        for label in sorted(largest[sizes[largest] >= _LEAST_IMAGES])
    }


def separation(first: Floats, second: Floats) -> float:
    """The balanced accuracy of a ridge regression, with each image left out in turn."""
    count = min(len(first), len(second))
    inputs, signs = np.vstack([first[:count], second[:count]]), np.repeat([1.0, -1.0], count)
    inputs = (inputs - inputs.mean(axis=0)) / (inputs.std(axis=0) + 0.1 * inputs.std() + 1e-9)
    inverse = np.linalg.inv(inputs @ inputs.T + inputs.shape[1] / 4 * np.eye(len(inputs)))
    left_out = signs - inverse @ signs / np.diag(inverse)
    return float((np.sign(left_out) == signs).mean())
