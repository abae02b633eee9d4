from itertools import permutations

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from modekit.train import StyleMechanism
from modekit.train.config.settings import OptimizerSettings
from modekit.train.data.examples import Batch
from modekit.train.engine.method import Setup
from modekit.train.engine.update import lr_factor
from modekit.train.engine.validation import fit_temperature
from modekit.train.methods.mode.mode_f import ModeF
from modekit.train.methods.mode.objective import shares
from modekit.train.methods.registry import resolve


class Negative(StyleMechanism):
    """Gives each image one explored form, so that the full objective is known."""

    def split(self, images):
        return images.new_zeros(len(images), 1), images

    def render(self, style, content):
        return 1 - content


def method_and_batch(**options):
    torch.manual_seed(0)
    settings = resolve({"method": "mode-f", "backbone": "convnet", "search": "random", **options})
    method = ModeF(Setup(settings, (16, 16), 4, 3, True, Negative()))
    nn.init.normal_(method.classifier.head.weight, std=20)
    return method, Batch(torch.rand(4, 3, 16, 16), torch.arange(4), torch.tensor([0, 0, 0, 1]))


@pytest.mark.parametrize("share", [0.01, 0.3, 0.5, 0.75, 1])
def test_share_keeps_the_expected_objective(share):
    method, batch = method_and_batch(share=share, beta=0.2)
    clean, explored = (
        F.cross_entropy(method.classifier(images), batch.labels)
        for images in (batch.images, 1 - batch.images)
    )
    losses = [
        method.loss(Batch(batch.images[order], batch.labels[order], batch.domains[order]))["loss"]
        for order in map(list, permutations(range(4)))
    ]
    torch.testing.assert_close(torch.stack(losses).mean(), 0.8 * clean + 0.2 * explored)


def test_up_to_a_half_the_update_sees_no_more_images():
    assert [shares(16, share) for share in (0.01, 0.3, 0.5, 1)] == [
        (1, 15),
        (5, 11),
        (8, 8),
        (16, 16),
    ]


def test_learned_weights_follow_group_dro():
    method, batch = method_and_batch(domain_weights="learned", weight_step=0.5, beta=0)
    losses = F.cross_entropy(method.classifier(batch.images), batch.labels, reduction="none")
    risks = torch.stack([losses[:3].mean(), losses[3]])
    torch.testing.assert_close(method.loss(batch)["loss"], risks @ (0.5 * risks).softmax(0))
    weights = method.learned_domain_weights()
    torch.testing.assert_close(weights[0] / weights[1], (0.5 * (risks[0] - risks[1])).exp())


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"warmup": 0.2}, {0: 0.05, 19: 1, 20: 1, 60: 0.5}),
        ({"schedule": "cosine"}, {0: 1, 50: 0.5}),
        ({"schedule": "step", "decay_every": 4}, {39: 1, 40: 0.1, 80: 0.01}),
        ({"schedule": "constant"}, {0: 1, 99: 1}),
    ],
)
def test_schedules(settings, rates):
    optimizer = OptimizerSettings(lr=1, **settings)
    assert {step: lr_factor(optimizer, step, 100, 10) for step in rates} == pytest.approx(rates)


def test_the_temperature_undoes_overconfidence():
    torch.manual_seed(0)
    logits = 2 * torch.randn(5000, 5)
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    assert fit_temperature(3 * logits, labels) == pytest.approx(3, rel=0.06)


def test_no_mistakes_do_not_give_certainty():
    logits = torch.tensor([[9.0, 0]] * 19)
    temperature = fit_temperature(logits, torch.zeros(19, dtype=torch.long))
    assert (logits / temperature).softmax(1)[0, 0] == pytest.approx(0.975, abs=1e-3)
