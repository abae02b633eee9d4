from dataclasses import replace
from random import Random

import pytest
import torch

from modekit.train.methods.registry import METHODS, resolve

# Brings forward what a method would do only late, or seldom.
AT_ONCE = {"penalty_from": 0, "episodes_from": 0, "mask_from": 0, "ramp_epochs": 0, "chance": 1}
SMALL = {"context_width": 4, "width": 4, "decoder_steps": 1}
# The methods whose step is a function of no option.
WITHOUT_OPTIONS = ["erm", "probe"]


def ends(draw):
    values = [draw(Random(seed)) for seed in range(100)]
    return min(values), max(values)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in METHODS if name not in WITHOUT_OPTIONS])
def test_each_drawn_option_changes_the_update(name, build):
    def weights(settings):
        method, update, batch = build(name, size=16, images=9, **settings)
        for module in method.classifier.modules():
            if isinstance(module, torch.nn.Conv2d | torch.nn.Linear):
                torch.nn.init.kaiming_normal_(module.weight)
        for step in range(6):
            torch.manual_seed(step)
            method.step(replace(batch, step=step, epoch=step, progress=step / 6), update)
        return torch.cat([weight.flatten() for weight in method.classifier.state_dict().values()])

    options = resolve({"method": name}).options
    base = {key: value for key, value in (AT_ONCE | SMALL).items() if key in options}
    space, usual = METHODS[name].space_with(options), weights(base)
    assert space and torch.equal(usual, weights(base))
    for key, draw in space.items():
        drawn = (weights(base | {key: value}) for value in ends(draw))
        assert not all(torch.equal(usual, other) for other in drawn), key
