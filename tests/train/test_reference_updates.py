"""The rivals' updates, against those of their reference code.

`reference_updates.json` has, for each case, the reference's commit and a summary of what it did to
the classifier in three steps of plain gradient descent from the same weights, batch and draws.
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from modekit.train import Batch

CASES = json.loads((Path(__file__).parents[1] / "fixtures/reference_updates.json").read_text())
DESCENT = {"optimizer.name": "sgd", "optimizer.momentum": 0, "optimizer.weight_decay": 0}
STEPS = 3


def prepared(build, case):
    settings = DESCENT | {"lr": 0.002} | case["settings"]
    size = case.get("size", 16)  # more, where the reference cannot take maps of one pixel
    method, update, _ = build(case["method"], size=size, **settings)
    with torch.no_grad():
        for name, weight in method.named_parameters():
            random = np.random.default_rng(list(name.encode()))
            spread = (1.5 / weight[0].numel()) ** 0.5 if weight.ndim > 1 else 0.1
            weight.copy_(torch.tensor(random.normal(0, spread, weight.shape)))
        if not method.classifier.head.bias.requires_grad:
            method.classifier.head.bias.zero_()
        if hasattr(method, "latent_domains"):
            method.latent_domains.copy_(torch.arange(12) // 5)
            method.cluster_weights.copy_(torch.tensor([0.2, 0.2, 0.5]))
    random = np.random.default_rng(0)
    images = random.random((12, 3, size, size)) * random.random((12, 3, 1, 1))
    labels = torch.tensor([0, 1, 2, 3, 0, 0, 1, 2, 3, 1, 2, 0])
    rows = torch.arange(12)
    if hasattr(method, "matches"):
        method.matches[:4] = torch.tensor([[0, 4, 11], [1, 6, 9], [2, 7, 10], [3, 3, 8]])

    def draw(own):
        pixels = torch.tensor(images).float()[own]
        return Batch(pixels, labels[own], own // 4, rows=own, draw=draw)

    return method, update, draw(rows)


def flat(*modules):
    return torch.cat([p.detach().flatten() for module in modules for p in module.parameters()])


def summary(change):
    """Its length, and its projections on random directions, each of about that size."""
    directions = np.random.default_rng(1).normal(size=(4, len(change)))
    return [change.norm().item(), *(directions @ change.numpy()).tolist()]


def our_change(method, update, batch, case):
    network = getattr(method, case.get("network", "classifier"))
    parts, length = (network.backbone, network.head), case["settings"].get("steps", STEPS)
    before = flat(*parts)
    for step in range(STEPS):
        torch.manual_seed(step)
        method.step(replace(batch, step=step, progress=step / length), update)
    return flat(*parts) - before


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["method"])
def test_the_update_is_the_references(case, build):
    expected = case["summary"]
    found = summary(our_change(*prepared(build, case), case))
    np.testing.assert_allclose(found, expected, atol=2e-3 * expected[0], rtol=0)


def test_no_other_reference_gives_erms_update():
    [erm] = [case["summary"] for case in CASES if case["method"] == "erm"]
    near = [case for case in CASES if np.allclose(case["summary"], erm, atol=0.02 * erm[0])]
    assert [case["method"] for case in near] == ["erm"]
