import numpy as np
import pytest
from scipy.special import softmax

from modekit.core.linear import calibrate, logits_of
from modekit.train.probe.folds import Fold
from modekit.train.probe.head import STRENGTHS, Labelled, Regression, tune

CLASSES, WIDTH = 4, 40
MEANS = 0.4 * np.random.default_rng(0).normal(size=(CLASSES, WIDTH)).astype("f4")
ZERO = np.zeros((WIDTH + 1, CLASSES), "f4")
BAYES = np.vstack([MEANS.T, -np.square(MEANS).sum(axis=1) / 2])


def drawn(count, seed=1):
    labels = np.arange(count) % CLASSES
    noise = np.random.default_rng(seed).normal(size=(count, WIDTH)).astype("f4")
    return Labelled(MEANS[labels] + noise, labels, np.ones(count))


def test_the_fit_balances_the_errors_against_the_tie():
    data, start = drawn(200), BAYES[:, ::-1]
    data = Labelled(7 * data.features + 3, data.labels, 1.0 + data.labels)
    [head] = Regression(data).path(start / 7, [0.05])
    errors = softmax(logits_of(head, data.features), axis=1) - np.eye(CLASSES)[data.labels]
    centred = data.features - data.features.mean(axis=0)
    gradient = centred.T @ (errors * data.weights[:, None]) / data.weights.sum()
    pull = 0.05 * np.square(centred).sum(axis=1).mean() * (head - start / 7)[:-1]
    assert np.linalg.norm(gradient + pull) < 0.02 * np.linalg.norm(pull)


@pytest.mark.parametrize(
    ("names", "chosen"),
    [(BAYES, "names"), (np.roll(BAYES, 1, axis=1), "zero"), (BAYES[::-1], "zero")],
    ids=["true", "shuffled", "meaningless"],
)
def test_the_held_out_images_decide_whether_the_names_count(names, chosen):
    first, second = np.arange(60).reshape(2, -1)
    folds = [Fold(first, second), Fold(second, first)]
    alone = tune(drawn(60), folds, {"zero": ZERO}, STRENGTHS)
    best = tune(drawn(60), folds, {"zero": ZERO, "names": names}, STRENGTHS)
    assert best.start_name == chosen
    assert best.loss < alone.loss if chosen == "names" else best.loss == alone.loss


def test_the_temperature_undoes_a_scaling():
    data = drawn(4000)
    logits = logits_of(BAYES, data.features)
    assert calibrate([logits / 50], [data.labels])[0] == pytest.approx(1 / 50, rel=0.1)
