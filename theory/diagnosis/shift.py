"""Whether a site differs from what a model knows: in its look, or in the model's own features."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.distance import cdist

from modekit.core.scores import Floats, auroc

LARGE_GAP = 1.0

_NEIGHBOURS = 5
_COPY, _BEYOND_COPIES = 0.3, 10  # a near copy lies within this part of that neighbour's distance
_MOST_KNOWN = 2000
_LEAST_SEPARATION, _STANDARD_ERRORS = 0.1, 3
_CHANCES = 3  # times the distance that sampling gives on average
_RIDGE = 0.01  # of the mean variance


def separation(site: Floats, known: Sequence[Floats]) -> float:
    """How often a site's image is further from the known signatures than one of those is.

    A half means that they look alike. Each distance counts beside those of its neighbours, so that
    another mix of classes or of sources hardly matters.
    """
    each = max(1, _MOST_KNOWN // len(known))
    references = np.unique(np.log(np.concatenate([own[:each] for own in known]) + 1e-3), axis=0)
    if len(references) <= _NEIGHBOURS + 1:
        return 0.5
    site = np.log(site + 1e-3)
    # On the known ones alone, a small sample's own axes would set any other image apart.
    both = np.concatenate([each - each.mean(axis=0) for each in (site, references)])
    variances, axes = np.linalg.eigh(np.cov(both.T))
    whitening = axes / np.sqrt(variances.clip(min=0) + _RIDGE * variances.mean())
    references = references @ whitening
    among = cdist(references, references)
    np.fill_diagonal(among, np.inf)
    rank = min(_BEYOND_COPIES, len(among) - 1) - 1
    beyond = np.partition(among, rank, axis=1)[:, rank]
    among[among < _COPY * beyond[:, None]] = np.inf  # a new image has no near copy among them
    usual = among.min(axis=1)

    def relative(distances: Floats) -> Floats:
        neighbours = np.argpartition(distances, _NEIGHBOURS, axis=1)[:, :_NEIGHBOURS]
        return distances.min(axis=1) / (usual[neighbours].mean(axis=1) + 1e-9)

    return auroc(relative(cdist(site @ whitening, references)), relative(among))


def is_apart(found: float, images: int, known: int) -> bool:
    """Whether a `separation` is large, and beyond chance."""
    error = np.sqrt((1 / images + 1 / min(known, _MOST_KNOWN)) / 12)
    return bool(found - 0.5 > max(_LEAST_SEPARATION, _STANDARD_ERRORS * error))


def mean_gap(site: Floats, known: Floats) -> float:
    """The squared Mahalanobis distance between two samples' mean signatures, beyond chance.

    It also sees a site that lies within a more varied source. Another mix of classes may move it.
    """
    samples = [np.log(each.astype(float) + 1e-3) for each in (site, known)]
    covariance = np.cov(np.concatenate([each - each.mean(axis=0) for each in samples]).T)
    ridge = _RIDGE * np.trace(covariance) / len(covariance) + 1e-9
    inverse = np.linalg.inv(covariance + ridge * np.eye(len(covariance)))
    gap, chance = samples[0].mean(axis=0) - samples[1].mean(axis=0), 1 / len(site) + 1 / len(known)
    return float(gap @ inverse @ gap - _CHANCES * chance * np.trace(inverse @ covariance))
