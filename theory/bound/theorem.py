"""The formulas of Theorem 2, Corollary 1 and Eq. 52 in Dai et al. (ICML 2023)."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from modekit.core.errors import InputError

_SAME_STYLE = 1e-3  # of the typical cost: below it, a secant is rounding error over nothing


@dataclass(frozen=True)
class Constants:
    """What Corollary 1 assumes and nothing measures. The defaults are placeholders.

    `loss_cap` is M, `diameter` is diam(W), `weight_lipschitz` is L, and `confidence` is the
    probability 1 - 4 exp(-t).
    """

    b0: float = 1.0
    b1: float = 1.0
    loss_cap: float = 10.0
    diameter: float = 1.0
    weight_lipschitz: float = 1.0
    confidence: float = 0.95

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 < value < (1 if name == "confidence" else math.inf):
                allowed = "between 0 and 1" if name == "confidence" else "positive and finite"
                raise InputError(f"{name} must be {allowed}, not {value}.")


@dataclass(frozen=True)
class Epsilon:
    clean_complexity: float
    explored_complexity: float
    clean_concentration: float
    explored_concentration: float

    @property
    def total(self) -> float:
        return float(sum(vars(self).values()))


@dataclass(frozen=True)
class Lipschitz:
    """Two estimates of L_c. Both approach it from below, so the larger is the better one."""

    secant: float
    gradient: float

    @property
    def largest(self) -> float:
        return max(self.secant, self.gradient)


@dataclass(frozen=True)
class RiskBound:
    """Eq. 52: the target's risk is at most `total`, which is the sum of the other three."""

    risk: float
    source: float
    exploration: float
    total: float


def epsilon(
    sizes: ArrayLike,
    weights: ArrayLike,
    beta: float,
    parameters: int,
    constants: Constants | None = None,
) -> Epsilon:
    """Corollary 1, for sources of `sizes` images with the weights lambda.

    With C = sqrt(M diam(W) L d') and D = 2 M sqrt(2t), it is
    (1 - beta) (b0 C + D) sum_l lambda_l / sqrt(n_l) + beta (b1 C + D) / sqrt(sum_l n_l).

    Args:
        sizes: n, the training images of each source.
        weights: lambda, which sums to 1.
        beta: The weight of the explored images.
        parameters: d', the number of the network's weights.
        constants: What is assumed. The defaults are placeholders.

    Returns:
        The four parts, and their `total`.
    """
    given = constants or Constants()
    clean = (1 - beta) * float(np.dot(weights, 1 / np.sqrt(sizes)))
    explored = beta / math.sqrt(np.sum(sizes))
    complexity = math.sqrt(given.loss_cap * given.diameter * given.weight_lipschitz * parameters)
    concentration = 2 * given.loss_cap * math.sqrt(2 * math.log(4 / (1 - given.confidence)))
    return Epsilon(
        clean_complexity=given.b0 * complexity * clean,
        explored_complexity=given.b1 * complexity * explored,
        clean_concentration=concentration * clean,
        explored_concentration=concentration * explored,
    )


def lipschitz(loss_changes: ArrayLike, costs: ArrayLike, gradient_norms: ArrayLike) -> Lipschitz:
    """The largest |change of loss| / c over pairs of styles, and the largest gradient norm.

    Args:
        loss_changes: How an image's loss changed, for each pair of styles.
        costs: c, the distance within each of those pairs.
        gradient_norms: The norms of the loss's gradient in the style.

    Returns:
        Both estimates of L_c, and the `largest`.
    """
    changes, lengths = np.abs(np.ravel(loss_changes)), np.ravel(costs)
    apart = lengths > _SAME_STYLE * lengths.mean()
    secant = np.max(changes[apart] / lengths[apart], initial=0)
    return Lipschitz(float(secant), float(np.max(np.ravel(gradient_norms), initial=0)))


def risk_bound(
    *,
    clean_risk: float,
    explored_risk: float,
    beta: float,
    lipschitz: float,
    distances: ArrayLike,
    weights: ArrayLike,
    min_distance: float,
) -> RiskBound:
    """Eq. 52: R_t <= R + (1 - beta) L_c sum_l lambda_l W(S_t, S_l) + beta L_c min W(S_t, S_a).

    Args:
        clean_risk: The loss on the sources' own images.
        explored_risk: That on the explored images. R is their mean, weighted by beta.
        beta: The weight of the explored images.
        lipschitz: L_c, the loss's slope in the style.
        distances: W from the target to each source.
        weights: lambda, which sums to 1.
        min_distance: W from the target to the nearest mixture.

    Returns:
        The three terms, and their `total`.

    Raises:
        InputError: beta is not between 0 and 1.
    """
    if not 0 <= beta <= 1:
        raise InputError(f"beta must lie between 0 and 1, not {beta}.")
    risk = (1 - beta) * clean_risk + beta * explored_risk
    source = (1 - beta) * lipschitz * float(np.dot(weights, distances))
    exploration = beta * lipschitz * min_distance
    return RiskBound(risk, source, exploration, risk + source + exploration)
