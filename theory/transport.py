"""Exact Wasserstein-1 distances between samples, each with its floor."""

import os
import sys
import warnings
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from modekit.core.errors import InputError, ModekitError
from modekit.core.scores import Floats, Integers

if "torch" not in sys.modules:
    os.environ.setdefault("POT_BACKEND_DISABLE_PYTORCH", "1")  # or POT imports it

import ot

Matrix = NDArray[np.float64]

MAX_POINTS = 5000
_COLUMNS_AT_ONCE = 4096
_SOLVED = 1


@dataclass(frozen=True)
class Distance:
    """W between two samples of `size` points.

    A floor is W between two disjoint samples of one domain: what sampling alone gives. `excess`
    is the distance less the mean of the two floors. `interval` spans the central 95% of repeated
    draws without replacement, and `distance` is the first of those draws.
    """

    distance: float
    floor: float
    target_floor: float
    excess: float
    interval: tuple[float, float]
    size: int


@dataclass(frozen=True)
class SourceDistance(Distance):
    """`weight` is the source's lambda."""

    weight: float


def as_points(points: ArrayLike) -> Floats:
    array = np.asarray(points)
    array = array[:, None] if array.ndim == 1 else array
    if array.ndim != 2 or not 0 < len(array) <= MAX_POINTS:
        raise InputError(
            f"A sample is [points, dimensions], with 1 to {MAX_POINTS} points. "
            f"Got {list(array.shape)}."
        )
    if not np.isfinite(array).all():
        raise InputError("A sample holds NaN or infinite values.")
    return array


def costs(a: ArrayLike, b: ArrayLike) -> Matrix:
    """Euclidean distances in float64, with only a slice of the columns widened at a time."""
    a, b = as_points(a), as_points(b)
    if a.shape[1] != b.shape[1]:
        raise InputError(f"The samples have {a.shape[1]} and {b.shape[1]} dimensions.")
    squared = np.zeros((len(a), len(b)))
    for columns in column_slices(a.shape[1]):
        centre = a[:, columns].mean(axis=0, dtype=np.float64)  # keeps the expansion precise
        squared += ot.dist(a[:, columns] - centre, b[:, columns] - centre, metric="sqeuclidean")
    return np.sqrt(squared)


def column_slices(columns: int) -> list[slice]:
    return [slice(i, i + _COLUMNS_AT_ONCE) for i in range(0, columns, _COLUMNS_AT_ONCE)]


def plan(cost: Matrix, demand: Floats | None = None, iterations: int = 10**8) -> Matrix:
    """The optimal plan from uniform rows to the columns, which are uniform or as in `demand`."""
    if not np.isfinite(cost).all():  # POT would answer 0
        raise InputError("A transport cost is NaN or infinite.")
    supply = np.full(cost.shape[0], 1 / cost.shape[0])
    demand = np.ones(cost.shape[1]) if demand is None else demand.astype(np.float64)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        flows, report = ot.emd(
            supply, demand / demand.sum(), np.ascontiguousarray(cost), iterations, log=True
        )
    if report["result_code"] != _SOLVED:
        raise ModekitError(f"The transport solver did not converge: {report['warning']}")
    return np.asarray(flows)


def transport_cost(cost: Matrix) -> float:
    return float((plan(cost) * cost).sum())


def wasserstein(a: ArrayLike, b: ArrayLike) -> float:
    """W1(a, b) = min over couplings of E|a - b|, for two samples `[points, dimensions]`.

    Raises:
        InputError: A sample is empty, not finite or over 5,000 points, or the dimensions differ.
        ModekitError: The solver did not converge.
    """
    return transport_cost(costs(a, b))


def floor(points: ArrayLike, size: int, draws: int = 20, seed: int = 0) -> float:
    """The mean W between two disjoint samples of `size` points."""
    cost = costs(points, points)
    if not 1 <= size <= len(cost) // 2:
        raise InputError(f"A floor at size {size} needs {2 * size} points, and got {len(cost)}.")
    generator = np.random.default_rng(seed)
    orders = (generator.permutation(len(cost)) for _ in range(draws))
    return float(np.mean([_between(cost, o[:size], o[size : 2 * size]) for o in orders]))


def distance(
    target: ArrayLike,
    source: ArrayLike,
    size: int | None = None,
    *,
    target_floor: float | None = None,
    draws: int = 20,
    seed: int = 0,
) -> Distance:
    """W from a target to a source, with the floors and an interval. Shuffle both beforehand.

    Args:
        target: A sample `[points, dimensions]`.
        source: Another, with the same dimensions.
        size: The points on each side. By default half of the smaller sample.
        target_floor: The target's floor at that size, which spares computing it again.
        draws: How often each floor and the interval are sampled.
        seed: Decides those draws.

    Returns:
        The distance, both floors, the excess over them, and an interval.

    Raises:
        InputError: As in `wasserstein`, or a sample has fewer than twice `size` points.
    """
    cost = costs(target, source)
    size = min(cost.shape) // 2 if size is None else size
    source_floor = floor(source, size, draws, seed)
    target_floor = floor(target, size, draws, seed) if target_floor is None else target_floor
    generator = np.random.default_rng(seed)
    first = transport_cost(cost[:size, :size])
    others = [
        _between(cost, *(generator.permutation(count)[:size] for count in cost.shape))
        for _ in range(draws)
    ]
    low, high = np.quantile([first, *others], [0.025, 0.975]).tolist()
    excess = first - (source_floor + target_floor) / 2
    interval = (min(low, first), max(high, first))
    return Distance(first, source_floor, target_floor, excess, interval, size)


def _between(cost: Matrix, rows: Integers, columns: Integers) -> float:
    return transport_cost(cost[np.ix_(rows, columns)])
