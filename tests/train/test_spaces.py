import json
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest
import torch

from modekit.train.methods.registry import METHODS, resolve
from modekit.train.sweep import sweep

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


def test_a_sweep_goes_on_with_the_space_that_it_began_with(few_shapes, sweeps_in_process):
    def drawn(out, draws):
        settings = {"backbone": "convnet", "size": 16, "steps": 1, "batch_size": 8, "device": "cpu"}
        asked = {"methods": "dsu", "targets": "fog", "seeds": 1, "settings": settings}
        assert sweep(few_shapes, out=out, draws=draws, **asked).finished == draws
        record = Path(out, f"records/dsu_fog_seed0_draw{draws - 1}.json")
        return json.loads(record.read_text())["drawn"].keys() - {"optimizer.lr"}

    assert drawn("new", 2) == drawn("new", 3) == {"chance"}
    drawn("old", 1)
    plan = json.loads(Path("old/sweep.json").read_text())
    del plan["variants"]["dsu"]["the version of the search space"]  # as the first release wrote it
    Path("old/sweep.json").write_text(json.dumps(plan))
    assert drawn("old", 2) == {"lambda_sem"}
