"""The default recipe fine-tunes a transformer, and keeps the mean of its later weights."""

import pytest
import torch

from modekit.core import ModekitError
from modekit.train import load_run, train
from modekit.train.engine.method import use_bfloat16
from modekit.train.engine.selection import Averaging
from modekit.train.engine.update import layer_factors
from modekit.train.fit.recipe import configure
from modekit.train.sweep.variants import read_variants

RESNET = "resnet18.tv_in1k"
SMALL_VIT = {"backbone": "test_vit", "size": 32, "model.pretrained": False}


@pytest.mark.parametrize(
    ("given", "backbone", "side"),
    [
        ({}, "dinov2", 112),
        ({"method": "erm"}, "dinov2", 112),
        ({"backbone": "dinov2"}, "dinov2", 112),
        ({"preset": "cpu"}, "dinov2", 112),
        ({"preset": "gpu"}, "dinov2", 224),
        ({"method": "ccfp"}, RESNET, 128),
        ({"model.weights": "mine.pth"}, RESNET, 128),
        ({"model.pretrained": False}, "resnet18", 128),
        ({"method": "probe", "backbone": "dinov2"}, "dinov2", 224),
    ],
)
def test_the_default_backbone(given, backbone, side):
    found = configure({"device": "cpu"} | given)
    assert (found.backbone, found.size) == (backbone, (side, side))
    assert (found.select_by == "average") == (backbone == "dinov2" and found.method != "probe")


def test_the_methods_of_a_sweep_share_their_default_backbone():
    def backbones(methods, defaults=None):
        _, variants, defaults = read_variants(
            {"methods": methods}, None, None, {"device": "cpu"}, {}, defaults, False
        )
        return {each.settings.backbone for each in variants}, defaults

    ours, begun = backbones("erm,mode-x")
    assert ours == backbones("erm,coral", begun)[0] == {"dinov2"}
    rivals, begun = backbones("erm,ccfp")
    assert rivals == backbones("mode-x", begun)[0] == {RESNET}


def test_a_stage_is_a_quarter_of_the_blocks_and_earlier_ones_learn_slower(build):
    network = build("erm", **SMALL_VIT, **{"model.freeze_stages": 2})[0].classifier.backbone
    half = len(network.blocks) // 2
    trained = {".".join(n.split(".")[:2]) for n, p in network.named_parameters() if p.requires_grad}
    assert trained == {f"blocks.{n}" for n in range(half, 2 * half)} | {"norm.weight", "norm.bias"}
    factors = layer_factors(network, 0.5)
    rates = [factors[block.mlp.fc1.weight] for block in network.blocks[half:]]
    assert rates == [0.5**n for n in reversed(range(half))]


def test_attention_is_unfused_only_in_bfloat16(build):
    method = build("erm", **SMALL_VIT)[0]
    for wanted in (True, False):
        use_bfloat16(method, wanted)
        assert method.classifier.backbone.blocks[0].attn.fused_attn is not wanted


@pytest.mark.slow
def test_the_run_keeps_the_mean_of_the_last_three_quarters(quick, monkeypatch):
    biases, after_step = [], Averaging.after_step

    def note(self, step):
        biases.append(self._method.classifier.head.bias.detach().clone())
        after_step(self, step)

    monkeypatch.setattr(Averaging, "after_step", note)
    result = quick(steps=8, select_by="average")
    kept = load_run(result.run).method.classifier.head.bias
    torch.testing.assert_close(kept, torch.stack(biases[2:]).mean(dim=0))
    assert (result.averaged_from_step, result.kept_step) == (3, 8)
    assert not torch.allclose(kept, biases[-1])


@pytest.mark.slow
def test_the_mean_resumes_exactly(quick, few_shapes, interrupt_at):
    whole = quick(steps=8, select_by="average").run
    interrupt_at(5)
    with pytest.raises(ModekitError, match="--resume"):
        quick(steps=8, select_by="average", out="run")
    resumed = train(few_shapes, out="run", resume=True).run
    ours, theirs = (load_run(run).method.state_dict() for run in (whole, resumed))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_every_image_gets_a_new_stain_unless_colour_is_kept(build):
    method, _, batch = build("mode-x", stain=1)
    assert (method.at_another_site(batch).images != batch.images).flatten(1).any(1).all()
    assert build("mode-x", stain=1, keep="colour")[0].at_another_site(batch).images is batch.images
