import numpy as np
import pytest

from modekit.theory.diagnosis.shift import is_apart, separation


def cloud(seed, count, centre=0.0):
    return np.exp(np.random.default_rng(seed).normal(centre, 0.5, (count, 12)))


@pytest.mark.parametrize("copies", [1, 2, 3, 6])
def test_near_copies_in_a_source_do_not_set_its_own_new_images_apart(copies):
    known = np.repeat(cloud(0, 120), copies, axis=0)
    known *= np.random.default_rng(1).uniform(0.99, 1.01, known.shape)
    assert not is_apart(separation(cloud(2, 40), [known]), 40, len(known))
    assert is_apart(separation(cloud(2, 40, centre=0.7), [known]), 40, len(known))
