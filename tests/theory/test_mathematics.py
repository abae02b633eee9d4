import math

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import wasserstein_distance

from modekit.core import InputError, ModekitError
from modekit.theory import (
    Constants,
    distance,
    epsilon,
    lipschitz,
    nearest_mixture,
    risk_bound,
    transport,
    wasserstein,
)
from modekit.theory.diagnosis.estimators import Calibration, cot, limited_cot, sharpened


@pytest.fixture
def random():
    return np.random.default_rng(0)


def test_w_of_a_shifted_cloud_is_the_shift(random):
    cloud, shift = random.normal(1e4, 1, (60, 5000)), random.normal(size=5000)
    assert wasserstein(cloud, random.permutation(cloud) + shift) == pytest.approx(
        np.linalg.norm(shift)
    )


@pytest.mark.parametrize("sizes", [(50, 50), (37, 120)])
def test_w_agrees_with_scipy_in_one_dimension(sizes, random):
    a, b = random.normal(size=sizes[0]), random.exponential(size=sizes[1])
    assert wasserstein(a, b) == pytest.approx(wasserstein_distance(a, b))


def test_no_number_comes_from_a_failed_solver(random):
    with pytest.raises(ModekitError, match="did not converge"):
        transport.plan(random.random((80, 80)), iterations=5)
    with pytest.raises(InputError, match="NaN"):
        wasserstein([0, np.nan], [1, 2])


def test_the_excess_takes_out_what_sampling_gives(random):
    target, source = random.normal(size=(2, 200, 30))
    same = distance(target, source)
    assert same.distance > 5 and abs(same.excess) < 0.2
    assert same.interval[0] <= same.distance <= same.interval[1]
    covered_lens = distance(np.zeros_like(target), source)
    assert covered_lens.distance < covered_lens.floor and covered_lens.excess > 2


@pytest.mark.parametrize(("gamma", "alpha"), [(1, (0.6, 0.1, 0.3)), (0.5, (0.2, 0.2, 0.6))])
def test_a_planted_mixture_is_found(gamma, alpha, random):
    slots = random.normal(size=(3, 40, 6)) + 5 * random.normal(size=(3, 1, 6))
    target = random.permutation(np.tensordot([0.6, 0.1, 0.3], slots, 1))
    found = nearest_mixture(target, list(slots), gamma)
    assert found.alpha == pytest.approx(alpha, abs=1e-3) and found.distance < 0.01


def test_the_minimum_is_a_real_distance_below_every_vertex(random):
    target, *slots = random.normal(size=(5, 40, 8)) + random.normal(size=(5, 1, 8))
    found = nearest_mixture(target, slots)
    assert found.distance == pytest.approx(wasserstein(target, np.tensordot(found.alpha, slots, 1)))
    assert found.distance <= min(wasserstein(target, slot) for slot in slots)
    assert nearest_mixture(target, slots, 0).distance == pytest.approx(
        wasserstein(target, slots[0])
    )


def eq_52(loss, target, sources, beta, constant, random):
    """Both sides, where every style meets every content: the theorem's assumptions, exactly."""
    contents, weights = random.normal(size=(20, 1, 1)), random.dirichlet(np.ones(len(sources)))
    found = nearest_mixture(target, sources)
    reachable = np.concatenate([*sources, np.tensordot(found.alpha, sources, 1)])
    result = risk_bound(
        clean_risk=weights @ [loss(styles, contents).mean() for styles in sources],
        explored_risk=loss(reachable, contents).max(axis=1).mean(),
        beta=beta,
        lipschitz=constant,
        distances=[wasserstein(target, styles) for styles in sources],
        weights=weights,
        min_distance=found.distance,
    )
    return loss(target, contents).mean(), result.total


@pytest.mark.parametrize("seed", range(30))
def test_eq_52_holds(seed):
    random = np.random.default_rng(seed)
    target, *sources = 0.2 * random.normal(size=(4, 30, 3)) + random.normal(size=(4, 1, 3))

    def loss(styles, contents):  # 2-Lipschitz in the style
        return 2 * np.linalg.norm(styles - contents, axis=2)

    risk, bound = eq_52(loss, 3 * target, sources, random.random(), 2, random)
    assert risk <= bound + 1e-9


@pytest.mark.parametrize(("beta", "spread"), [(0, 1), (0.3, 0), (1, 0)])
def test_eq_52_is_tight_for_a_shift_along_the_slope(beta, spread, random):
    cloud, step = spread * random.normal(size=(30, 2)), np.array([0.6, 0.8])

    def loss(styles, contents):
        return (3 * styles @ step + 50) + contents[..., 0]

    risk, bound = eq_52(loss, cloud + 5 * step, [cloud, cloud + 2 * step], beta, 3, random)
    assert bound == pytest.approx(risk)


def test_epsilon_of_a_worked_case():
    given = Constants(
        b0=2, b1=3, loss_cap=4, diameter=5, weight_lipschitz=5, confidence=1 - 4 * math.exp(-2)
    )
    found = epsilon([9, 16], [0.75, 0.25], beta=0.2, parameters=100, constants=given)
    clean, explored = 0.8 * (0.75 / 3 + 0.25 / 4), 0.2 / 5
    expected = [200 * clean, 300 * explored, 16 * clean, 16 * explored]
    assert list(vars(found).values()) == pytest.approx(expected)
    with pytest.raises(InputError, match="confidence"):
        Constants(confidence=95)


def test_the_lipschitz_estimate_is_the_largest_slope():
    found = lipschitz([1, -6, 1e-7], [1, 2, 1e-12], [0.5, 2])
    assert (found.secant, found.gradient, found.largest) == (3, 2, 3)


def test_cot_counts_only_as_far_as_the_confidence_has_fallen():
    even = np.array([0.5, 0.5])
    target = np.tile([[0.95, 0.05], [0.9, 0.1], [0.8, 0.2], [0.55, 0.45]], (100, 1))
    assert cot(target, even) == pytest.approx(0.625)

    def estimate(usual):
        sources = Calibration(np.array([[usual, 1 - usual]]), np.zeros(1, int), even)
        return limited_cot(target, sources, 0)

    assert [estimate(0.75), estimate(0.85)] == pytest.approx([0.8, 0.75])
    assert estimate(0.999) == pytest.approx(0.625 + 0.5 / np.sqrt(800 * np.pi), abs=1e-4)


def test_sharpening_undoes_a_shrinking_of_the_logits(random):
    logits = random.normal(0, 3, (50, 4))
    sources = Calibration(softmax(logits, axis=1), np.zeros(50, int), np.full(4, 0.25))
    faint = softmax(logits / 4, axis=1)
    np.testing.assert_allclose(sharpened(faint, sources, 1), sources.probabilities)
    np.testing.assert_allclose(sharpened(faint, sources, 0.5), softmax(logits / 2, axis=1))
