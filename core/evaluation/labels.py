"""Labels that are likely wrong, judged by the model and by the other images' labels.

At a new site the model errs too often to judge alone. So a ridge regression on its features also
predicts each label from all the others, and the two are weighed by how well they fit the labels.
"""

from collections.abc import Sequence

import numpy as np

from modekit.core.data.dataset import DomainDataset
from modekit.core.evaluation.results import SuspectLabel
from modekit.core.model import Features, unit_rows
from modekit.core.predictions import Predictions
from modekit.core.scores import Floats, Integers

_RIDGE = 1.0
_WRONG_SHARE = 0.05  # keeps the wrong labels from deciding the weights
_WEIGHING_IMAGES = 5000


def suspect_labels(
    found: Predictions, dataset: DomainDataset, classes: Sequence[str]
) -> list[SuspectLabel]:
    """The images for which another label is likelier than their own, the least plausible first."""
    probabilities = label_probabilities(found)
    own, likeliest = probabilities[np.arange(len(found)), found.labels], probabilities.argmax(1)
    return [
        SuspectLabel(
            dataset.path(found.rows[i]),
            classes[found.labels[i]],
            classes[likeliest[i]],
            float(own[i]),
        )
        for i in np.argsort(own, kind="stable")
        if own[i] < probabilities[i, likeliest[i]]
    ]


def label_probabilities(found: Predictions) -> Floats:
    """`[images, classes]`. An image's own label has no say in its row, but for the two weights."""
    from scipy.optimize import minimize
    from scipy.special import softmax

    assert found.features is not None
    classes = found.probabilities.shape[1]
    by_model = np.log(found.probabilities.clip(min=1e-12))
    by_others = _left_out_ridge(found.features, found.labels, classes)
    rows = np.random.default_rng(0).permutation(len(found))[:_WEIGHING_IMAGES]
    votes = np.stack([by_model[rows], by_others[rows]], axis=2, dtype=float)

    def loss(weights: Floats) -> float:
        own = softmax(votes @ weights, axis=1)[np.arange(len(rows)), found.labels[rows]]
        return float(-np.log((1 - _WRONG_SHARE) * own + _WRONG_SHARE / classes).mean())

    weights = minimize(loss, [0.5, 3], bounds=[(0, 1), (0, 10)]).x.tolist()
    return softmax(weights[0] * by_model + weights[1] * by_others, axis=1)


def _left_out_ridge(features: Features, labels: Integers, classes: int) -> Floats:
    """For each image, what a regression fitted to all the others gives, in closed form."""
    unit = unit_rows(features)
    inputs = unit_rows(unit - unit.mean(axis=0))
    targets = (labels[:, None] == np.arange(classes)).astype(np.float32)
    gram = inputs.T @ inputs + _RIDGE * np.eye(inputs.shape[1])
    solved = inputs @ np.linalg.inv(gram).astype(np.float32)
    leverage = (solved * inputs).sum(axis=1, keepdims=True)
    return (solved @ (inputs.T @ targets) - leverage * targets) / (1 - leverage)
