"""From a run's styles and losses, as arrays, to the terms of Theorem 2."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import cycle, islice

import numpy as np
from scipy.special import stdtrit

from modekit.core.card import Source
from modekit.core.scores import Floats, Integers
from modekit.theory import transport
from modekit.theory.bound import theorem
from modekit.theory.bound.mixture import Omega, slot_weights
from modekit.theory.bound.results import (
    ASSUMPTIONS,
    Bound,
    CurvePoint,
    Explored,
    RestyledRisk,
    Risks,
    Terms,
)
from modekit.theory.bound.theorem import Constants
from modekit.theory.transport import SourceDistance

_GAMMAS = (0.0, 1 / 3, 2 / 3, 1.0)
_BETAS = tuple(tenth / 10 for tenth in range(11))
_BETA_OF_GAMMA_CURVE = 0.3  # where the run's own is 0, at which gamma changes nothing
_MOST_SLOTS = 32


@dataclass(frozen=True)
class Recipe:
    """What the theorem needs to know of how a model was trained."""

    style: str
    beta: float
    gamma: float
    providers: int
    sources: dict[str, Source]
    classes: int
    parameters: int


class StyleSpace:
    """The distances from a target's styles to the sources' and to their mixes.

    Each sample is shuffled. Its first half serves the distances and the slots, so that both see
    the same points, and its second half is held out for the floors and the control. Each of
    `families` is a further slot: source images in the styles of one of MODE-X's families.
    """

    def __init__(
        self,
        target: Floats,
        sources: dict[str, Floats],
        families: dict[str, Floats],
        recipe: Recipe,
        seed: int,
    ) -> None:
        generator = np.random.default_rng(seed)
        self.target, size = target, len(target) // 2
        self.gammas = sorted({*_GAMMAS, recipe.gamma})
        floor = transport.floor(target, size, seed=seed)
        self.distances = {}
        for name, styles in sources.items():
            found = transport.distance(target, styles, size, target_floor=floor, seed=seed)
            self.distances[name] = SourceDistance(**vars(found), weight=recipe.sources[name].weight)

        by_distance = sorted(sources, key=lambda name: self.distances[name].distance)
        assigned = list(islice(cycle(by_distance), min(recipe.providers, _MOST_SLOTS)))
        sizes = np.array([recipe.sources[name].images for name in sources])
        origins = generator.choice(len(sources), size, p=sizes / sizes.sum())
        pools, rows = list(sources.values()), generator.permutation(size)
        pooled = np.stack([pools[origin][row] for origin, row in zip(origins, rows, strict=True)])
        self.slot_names = ("own", *assigned, *families)
        self._slots = [pooled, *(sources[name][generator.permutation(size)] for name in assigned)]
        self.nearest_of_sources = (
            Omega(target[:size], self._slots).nearest(recipe.gamma).distance if families else None
        )
        self._slots += families.values()

        omega = Omega(target[:size], self._slots)
        self.nearest = {gamma: omega.nearest(gamma) for gamma in self.gammas}
        self.control_source = by_distance[0]
        held_out = sources[self.control_source][size : 2 * size]
        self.control = Omega(held_out, self._slots).nearest(recipe.gamma)

    def target_styles(self, rows: Integers) -> Floats:
        return self.target[rows % len(self.target)]

    def nearest_styles(self, gamma: float, rows: Integers) -> Floats:
        weights = slot_weights(self.nearest[gamma].alpha, gamma).astype(np.float32)
        return np.tensordot(weights, [slot[rows % len(slot)] for slot in self._slots], 1)


@dataclass
class Restyled:
    """Validation images under named kinds of style: their losses, and the costs from their own."""

    domains: Integers
    own_styles: Floats
    searched_styles: list[Floats] = field(default_factory=list)
    mode_f_styles: list[Floats] = field(default_factory=list)
    losses: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    costs: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    slopes: list[float] = field(default_factory=list)

    def risk(self, kind: str, domain_weights: Floats) -> float:
        return float(self._weights(domain_weights) @ self.losses[kind])

    def in_target_styles(
        self, domain_weights: Floats, confidence: float, guess: float
    ) -> RestyledRisk:
        risk, count = self.risk("target", domain_weights), len(self.domains)
        deviations = self._weights(domain_weights) * np.subtract(self.losses["target"], risk)
        freedom = max(1, count - 1)
        error = np.linalg.norm(deviations) * math.sqrt(count / freedom)
        upper = float(risk + stdtrit(freedom, confidence) * error)
        return RestyledRisk(risk, upper, confidence, count, upper > guess)

    def _weights(self, domain_weights: Floats) -> Floats:
        weights = domain_weights[self.domains] / np.bincount(self.domains)[self.domains]
        return weights / weights.sum()

    def lipschitz(self) -> theorem.Lipschitz:
        changes = [np.subtract(self.losses[kind], self.losses["own"]) for kind in self.costs]
        return theorem.lipschitz(changes, list(self.costs.values()), self.slopes)


def bound_terms(
    recipe: Recipe, space: StyleSpace, restyled: Restyled, constants: Constants
) -> Bound:
    weights = np.array([source.weight for source in recipe.sources.values()])
    sizes = np.array([source.images for source in recipe.sources.values()], np.float64)
    slopes = restyled.lipschitz()

    def risks(gamma: float) -> Risks:
        return Risks(
            clean=restyled.risk("clean", weights),
            searched=restyled.risk(f"searched {gamma}", sizes)
            if restyled.searched_styles
            else None,
            at_minimum=restyled.risk(f"minimum {gamma}", sizes),
            shuffled=restyled.risk("shuffled", weights),
        )

    def point(beta: float, gamma: float, lipschitz: float = slopes.largest) -> CurvePoint:
        measured = risks(gamma)
        found = theorem.risk_bound(
            clean_risk=measured.clean,
            explored_risk=max(measured.searched or 0, measured.at_minimum),
            beta=beta,
            lipschitz=lipschitz,
            distances=[source.distance for source in space.distances.values()],
            weights=weights,
            min_distance=space.nearest[gamma].distance,
        )
        epsilon = theorem.epsilon(sizes, weights, beta, recipe.parameters, constants)
        terms = Terms(found.source, found.exploration, epsilon.total)
        return CurvePoint(beta, gamma, found.risk, terms, found.total)

    own, guess = point(recipe.beta, recipe.gamma), math.log(recipe.classes)
    return Bound(
        style=recipe.style,
        sources=space.distances,
        explored=_explored(recipe, space, restyled),
        lipschitz=slopes.largest,
        lipschitz_estimates=slopes,
        beta=recipe.beta,
        gamma=recipe.gamma,
        risk=own.risk,
        risks=risks(recipe.gamma),
        terms=own.terms,
        epsilon_parts=theorem.epsilon(sizes, weights, recipe.beta, recipe.parameters, constants),
        constants=constants,
        bound=own.bound,
        secant_total=point(recipe.beta, recipe.gamma, slopes.secant).bound,
        uniform_guess_risk=guess,
        vacuous=own.bound > guess,
        curves={
            "beta": [point(beta, recipe.gamma) for beta in _BETAS],
            "gamma": [point(recipe.beta or _BETA_OF_GAMMA_CURVE, gamma) for gamma in space.gammas],
        },
        assumptions=ASSUMPTIONS,
        restyled_risk=restyled.in_target_styles(weights, constants.confidence, guess),
    )


def _explored(recipe: Recipe, space: StyleSpace, restyled: Restyled) -> Explored:
    nearest = space.nearest[recipe.gamma]
    explored = Explored(
        distance=None,
        unexplored=None,
        floor=None,
        size=None,
        min_distance=nearest.distance,
        alpha=nearest.alpha,
        slots=space.slot_names,
        control=space.control.distance,
        control_floor=space.distances[space.control_source].floor,
        control_source=space.control_source,
        mode_f_min_distance=space.nearest_of_sources,
    )
    if not restyled.searched_styles:
        return explored
    size = min(len(restyled.own_styles), len(space.target) // 2)

    def distance_to(styles: list[Floats]) -> float:
        return transport.wasserstein(space.target[:size], np.concatenate(styles)[:size])

    return replace(
        explored,
        distance=distance_to(restyled.searched_styles),
        mode_f_distance=distance_to(restyled.mode_f_styles) if restyled.mode_f_styles else None,
        unexplored=distance_to([restyled.own_styles]),
        floor=transport.floor(space.target[: 2 * size], size),
        size=size,
    )
