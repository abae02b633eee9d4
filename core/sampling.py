"""Stratified samples."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from modekit.core.scores import Integers


def ranks(groups: Integers, *keys: NDArray[Any]) -> Integers:
    """Each item's place within its group. The last key counts most, and the order breaks ties."""
    order = np.lexsort([*keys, groups])
    places = np.empty(len(order), np.int64)
    places[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return places


def in_turns(*columns: NDArray[Any]) -> Integers:
    """A fixed random order of the rows, which takes one from each combination of values in turn."""
    order = np.random.default_rng(0).permutation(len(columns[0]))
    strata = np.unique(np.stack(columns, axis=1), axis=0, return_inverse=True)[1].ravel()
    return order[np.argsort(ranks(strata[order]), kind="stable")]
