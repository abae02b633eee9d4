import numpy as np
import pytest

from modekit.theory.diagnosis.estimators import moved_by_chance


@pytest.mark.parametrize(
    ("mix", "images"),
    [([0.001] * 1000, 100), ([0.7, 0.2, 0.1, 0], 20), ([0.25] * 4, 5000), ([1.0, 0], 9)],
)
def test_what_chance_moves_is_what_samples_show(mix, images):
    samples = np.random.default_rng(0).multinomial(images, mix, 4000) / images
    simulated = np.abs(samples - mix).sum(axis=1).mean() / 2
    assert moved_by_chance(np.array(mix), images) == pytest.approx(simulated, rel=0.03)
