from pathlib import Path

import numpy as np
import pytest

from modekit.core import InputError, ModekitError, evaluate
from modekit.export import export
from modekit.infer import Predictor
from modekit.theory.from_run import bound
from modekit.train import load_run, train
from modekit.train.methods.augmentation.ccfp import CCFP
from modekit.train.methods.registry import METHODS

STEPPED = [name for name in METHODS if name != "probe"]
COMMON = {"model.pretrained": False, "model.dropout": 0.2, "evaluate_every": 2, "swad.window": 2}
EXTRA = {
    "mode-a": {"decoder_steps": 2},
    "cirl": {"mask_from": 0},
    "irm": {"penalty_from": 2},
    "vrex": {"penalty_from": 4},
    "dsu": {"dual": True},
    "padain": {"chance": 0.5},
    "dann": {"gradient_penalty": 0.1},
    "ddaig": {"width": 4},
    "fishr": {"penalty_from": 2},
    "epi-fcr": {"episodes_from": 2},
    "arm": {"context_width": 4},
    "l2a-ot": {"width": 4},
    "cicf": {"samples": 6},
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "mode-f" else pytest.mark.slow) for name in STEPPED],
)
def test_it_trains_resumes_and_exports(name, quick, few_shapes, interrupt_at, traced_once):
    settings = COMMON | EXTRA.get(name, {})
    recipe = {"method": name, "backbone": "test_resnet", "size": 32, "steps": 6, "swad": True}
    whole = quick(out="whole", target="fog", settings=settings, **recipe)
    interrupt_at(3)
    with pytest.raises(ModekitError, match="step 3 of 6"):
        quick(out="broken", target="fog", settings=settings, **recipe)
    assert train(few_shapes, out="broken", resume=True).resumed_from_step == 3
    assert len({Path(run, "weights.safetensors").read_bytes() for run in ("whole", "broken")}) == 1

    exported = export(whole.run)
    assert exported.max_probability_difference < 1e-4
    assert evaluate(Predictor(exported.path), few_shapes / "fog").accuracy == whole.target_accuracy


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ccfp", "cnsn", "groupdro"])
def test_the_bound_takes_changed_networks_and_learned_weights(name, quick, shapes):
    result = quick(shapes, method=name, target="fog", steps=4)
    diagnosis = bound(result.run, target="fog")
    assert diagnosis.bound >= diagnosis.terms.source > 0
    weights = [source.weight for source in diagnosis.sources.values()]
    assert sum(weights) == pytest.approx(1) and (np.ptp(weights) > 0) == (name == "groupdro")


@pytest.mark.parametrize(
    "name", ["groupdro", "irm", "vrex", "coral", "dann", "crossgrad", "ddaig", "mldg"]
)
def test_one_domain_is_refused_before_training(name, quick):
    with pytest.raises(InputError, match=f"{name} compares source domains, and there is only one"):
        quick(method=name, sources="paint", out="run")
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ccfp", "mixstyle", "dsu", "padain", "cnsn"])
def test_a_backbone_without_insertion_points_is_refused_before_training(name, quick):
    with pytest.raises(InputError, match="convolutional feature maps"):
        quick(method=name, backbone="test_vit", size=32, out="run", settings=COMMON)
    assert not Path("run").exists()


def test_all_networks_start_from_the_parent(quick, monkeypatch):
    parent = quick(method="ccfp", steps=2)
    before = load_run(parent.run).method.classifier.state_dict()
    trained = []  # the run will not keep the plain network
    monkeypatch.setattr(CCFP, "after_training", lambda method, _: trained.append(method))
    quick(method="ccfp", init=parent.run, steps=1, lr=1e-9)
    [child] = trained
    assert before["inserted.0.gamma"].abs().max() > 1e-4
    for network in (child.classifier, child.plain):
        for name, tensor in network.state_dict().items():
            np.testing.assert_allclose(tensor, before[name], atol=1e-6)
