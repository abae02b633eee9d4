import json

import pytest
import torch
from safetensors.torch import load_file

from modekit.train import Updater
from modekit.train.config.settings import SwadSettings
from modekit.train.engine.swad import Swad, Valley, find_valley
from modekit.train.engine.validation import Validation


@pytest.mark.parametrize(
    ("losses", "valley"),
    [
        ([5, 4, 3, 2], None),
        ([5, 1, 1.1, 0.9], None),
        ([5, 1, 1, 1], Valley(1, 3, False)),
        ([5, 1, 1, 1, 1.29, 1.31], Valley(1, 4, False)),  # the rim is 1.3
        ([1, 1, 1, *[2] * 5, 1, 2], Valley(0, 8, False)),
        ([1, 1, 1, *[2] * 6, 1], Valley(0, 2, True)),
        ([1, 1, 10, 5], Valley(0, 3, False)),  # the mean of three sets the rim: 5.2
    ],
)
def test_the_valley(losses, valley):
    assert find_valley(losses, SwadSettings()) == valley


@pytest.mark.parametrize(
    ("losses", "first", "last"),
    [([9, 8, 7, 6], 7, 8), ([9, 8, 1, 1, 1, 2, 1, 2], 5, 14), ([1, 1, 1, *[2] * 6], 1, 6)],
)
def test_every_step_of_the_valley_is_averaged(losses, first, last, build):
    network = build("erm", size=16)[0].classifier
    swad = Swad(network, SwadSettings())
    for step in range(1, 2 * len(losses) + 1):
        network.head.bias.data.fill_(step**2)
        swad.add_step()
        if step % 2 == 0:
            swad.end_segment(losses[: step // 2])
            assert len(swad.tensors()) <= 2 + 6
    swad.apply([])
    squares = [step**2 for step in range(first, last + 1)]
    assert network.head.bias.tolist() == pytest.approx([sum(squares) / len(squares)] * 4)


@pytest.mark.parametrize("freeze", [False, True])
def test_batch_norms_are_measured_anew_unless_frozen(freeze, build):
    method, _, batch = build("erm", "resnet18", **{"model.freeze_batch_norm": freeze})
    network, backbone = method.classifier, method.classifier.backbone
    backbone.bn1.running_mean.fill_(7)
    swad = Swad(network, SwadSettings())
    swad.add_step()
    swad.end_segment([1])
    swad.apply(batch.images.chunk(3))
    measured = backbone.conv1((batch.images - network.mean) / network.std).mean((0, 2, 3))
    expected = torch.full_like(measured, 7) if freeze else measured
    torch.testing.assert_close(backbone.bn1.running_mean, expected)


def test_a_run_keeps_the_mean_and_stops_past_the_valley(quick, monkeypatch):
    losses, scores = iter([9, 1, 1, 1, 5, 5, 1]), Validation.evaluate
    monkeypatch.setattr(
        Validation, "evaluate", lambda *given: scores(*given) | {"validation_loss": next(losses)}
    )
    biases, update = [], Updater.__call__

    def watched(self, loss):
        update(self, loss)
        biases.append(self._optimizers["main"].param_groups[0]["params"][-1].detach().clone())

    monkeypatch.setattr(Updater, "__call__", watched)
    result = quick(steps=50, swad=True, settings={"evaluate_every": 2, "swad.patience": 2})
    assert (result.averaged_from_step, result.kept_step, result.steps) == (3, 8, 12)
    kept = load_file(result.run / "weights.safetensors")["classifier.head.bias"]
    torch.testing.assert_close(kept, torch.stack(biases[2:8]).mean(0))
    assert json.loads((result.run / "result.json").read_text())["averaged_from_step"] == 3
