"""The minimum over Omega: the mix of source styles that lies nearest to a target."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import minimize

from modekit.core.errors import InputError
from modekit.theory.transport import Matrix, as_points, column_slices, plan

_ROUNDS = 20


@dataclass(frozen=True)
class Mixture:
    distance: float
    alpha: tuple[float, ...]


def slot_weights(alpha: ArrayLike, gamma: float) -> Matrix:
    """Eq. 15: gamma of the mix, and the rest from slot 0."""
    weights = gamma * np.asarray(alpha, np.float64)
    weights[0] += 1 - gamma
    return weights


class Omega:
    """The mixes of some slots, seen from a target.

    Only inner products are kept, so that trying an alpha costs nothing per dimension.
    """

    def __init__(self, target: ArrayLike, slots: Sequence[ArrayLike]) -> None:
        points, draws = as_points(target), [as_points(slot) for slot in slots]
        if len({draw.shape for draw in draws}) != 1 or draws[0].shape[1] != points.shape[1]:
            raise InputError("The slots must have one shape, and the target's dimensions.")
        count, size = len(draws), len(draws[0])
        self._norms = np.zeros(len(points))
        self._cross = np.zeros((len(points), size, count))
        self._gram = np.zeros((size, count, count))
        for columns in column_slices(points.shape[1]):
            centre = points[:, columns].mean(axis=0, dtype=np.float64)
            part = points[:, columns] - centre
            stack = np.stack([draw[:, columns] - centre for draw in draws], axis=1)
            self._norms += np.square(part).sum(axis=1)
            self._cross += (part @ stack.reshape(size * count, -1).T).reshape(self._cross.shape)
            self._gram += stack @ stack.transpose(0, 2, 1)

    def nearest(self, gamma: float) -> Mixture:
        if not 0 <= gamma <= 1:
            raise InputError(f"gamma must lie between 0 and 1, not {gamma}.")
        count = self._gram.shape[1]
        starts = [*np.eye(count), np.full(count, 1 / count)]
        return min((self._descend(alpha, gamma) for alpha in starts), key=lambda m: m.distance)

    def _descend(self, alpha: Matrix, gamma: float) -> Mixture:
        """Alternate between the best plan for this alpha and the best alpha for that plan."""
        best = Mixture(np.inf, ())
        for _ in range(_ROUNDS):
            weights = slot_weights(alpha, gamma)
            squared = self._norms[:, None] - 2 * self._cross @ weights
            cost = np.sqrt((squared + self._gram @ weights @ weights).clip(min=0))
            flows = plan(cost)
            found = Mixture(float((flows * cost).sum()), tuple(alpha.tolist()))
            settled = found.distance >= best.distance * (1 - 1e-5) or not found.distance
            best = min(best, found, key=lambda mixture: mixture.distance)
            if settled:
                break
            alpha = self._best_alpha(flows / found.distance, alpha, gamma)
        return best

    def _best_alpha(self, flows: Matrix, alpha: Matrix, gamma: float) -> Matrix:
        rows, columns = flows.nonzero()
        mass, norms = flows[rows, columns], self._norms[rows]
        cross, gram = self._cross[rows, columns], self._gram[columns]

        def cost_and_gradient(alpha: Matrix) -> tuple[float, Matrix]:
            weights = slot_weights(alpha, gamma)
            pull = gram @ weights - cross
            lengths = np.sqrt((norms + (pull - cross) @ weights).clip(min=1e-18))
            return mass @ lengths, gamma * (mass / lengths) @ pull

        simplex = {"type": "eq", "fun": lambda alpha: alpha.sum() - 1}
        bounds = [(0, 1)] * len(alpha)
        result = minimize(cost_and_gradient, alpha, jac=True, bounds=bounds, constraints=simplex)
        moved: Matrix = result.x.clip(0, 1)
        return moved / moved.sum() if moved.sum() > 0 else alpha


def nearest_mixture(target: ArrayLike, slots: Sequence[ArrayLike], gamma: float = 1) -> Mixture:
    """min over alpha of W(target, gamma * sum_k alpha_k slots[k] + (1 - gamma) * slots[0]).

    The descent starts from each vertex and from the centre. Any alpha keeps the bound valid.

    Args:
        target: A sample `[points, dimensions]`.
        slots: Independent samples of one shape, which mix row by row (Eq. 3 of Dai et al.).
        gamma: How much of the first slot may be replaced.

    Returns:
        The least distance found, and its alpha.

    Raises:
        InputError: The shapes differ, or gamma is not between 0 and 1.
    """
    return Omega(target, slots).nearest(gamma)
