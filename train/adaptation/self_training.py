"""A head that learns from a few labels, and from pseudo-labels for the site's other images.

It is a kernel ridge regression on the residuals of a centred head. Each image's pseudo-label comes
from a fit without that image.
"""

import numpy as np
from scipy.special import softmax

from modekit.core.centring import Centring, floored
from modekit.core.linear import logits_of, one_hot
from modekit.core.scores import Floats, Integers

MOST_LABELS = 500  # with more, pseudo-labels add little, and the cost grows with the cube

_UNLABELLED_IMAGES = 400
_ROUNDS, _PSEUDO_LABEL_WEIGHT = 2, 0.3
_PRIOR = 0.65  # the deviation of the centred head's outputs, over that of one-hot labels
_BIAS = 0.1  # its prior variance, where the features have 1


def class_mix(labels: Integers, classes: int) -> Floats:
    return (np.bincount(labels, minlength=classes) + 1) / (len(labels) + classes)


class SelfTraining:
    """On a site's `features`, of which the `rows` have labels. All classes get equal weight."""

    def __init__(self, features: Floats, rows: Integers, centring: Centring) -> None:
        others = np.setdiff1d(np.arange(len(features)), rows)[:_UNLABELLED_IMAGES]
        self._site, self._used = features, features[np.concatenate([rows, others])]
        self._centring, self._mean = centring, features.mean(axis=0)
        self._scale = floored(features.std(axis=0))
        self._inputs = ((self._used - self._mean) / self._scale).astype(float)
        self._kernel = self._inputs @ self._inputs.T + _BIAS

    def fit(self, known: Integers, labels: Integers, classes: int) -> tuple[Floats, Floats]:
        """From the `labels` of the `known` ones among the rows: a head, and logits for all rows.

        The logits of a row that is not known do not depend on its own pseudo-label.
        """
        mix, sharpness = class_mix(labels, classes), 6 + 1.5 * np.log(classes)
        prior = self._centring.head(self._site, 1, mix / 2)
        prior -= prior.mean(axis=1, keepdims=True)
        deviation = float(logits_of(prior, self._site).std()) or 1
        prior *= _PRIOR * np.sqrt(classes - 1) / classes / deviation
        start, given = logits_of(prior, self._used), one_hot(labels, classes)

        kernel = self._kernel[np.ix_(known, known)] + np.diag(classes * mix[labels])
        dual = np.linalg.solve(kernel, given - 1 / classes - start[known])
        outputs = start + self._kernel[:, known] @ dual
        trust = np.full(len(start), _PSEUDO_LABEL_WEIGHT)
        trust[known] = 1
        for _ in range(_ROUNDS):
            targets = softmax(sharpness * outputs + np.log(mix), axis=1)
            targets[known] = given
            targets *= (len(targets) + classes) / (targets.sum(axis=0) + 1) / classes
            weights = targets.sum(axis=1)
            residuals = targets / weights[:, None] - 1 / classes - start
            inverse = np.linalg.inv(self._kernel + np.diag(1 / (trust * weights)))
            dual = inverse @ residuals
            outputs = start + residuals - dual / np.diag(inverse)[:, None]
        slopes = self._inputs.T @ dual / self._scale[:, None]
        head = prior + np.vstack([slopes, _BIAS * dual.sum(axis=0) - self._mean @ slopes])
        return sharpness * head, sharpness * outputs
