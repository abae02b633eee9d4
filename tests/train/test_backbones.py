import json

import pytest
import torch
from safetensors.torch import save_file

from modekit.core import InputError
from modekit.export import export
from modekit.train import load_run
from modekit.train.config.settings import ModelSettings
from modekit.train.models.backbones import build_backbone


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vit_small_patch14_dinov2", "vit_base_patch32_clip_224"])
def test_a_transformer_sees_every_pixel_of_any_size(name, build):
    method, update, batch = build("mode-f", name, size=40, images=3, providers=2)
    images = batch.images.clone().requires_grad_()
    [slope] = torch.autograd.grad(method.classifier(images).square().sum(), images)
    assert slope[..., -1, -1].all() and slope[..., 0, 0].all()
    assert method.step(batch, update)["explored_loss"].isfinite()


@pytest.mark.slow
def test_a_transformer_from_a_file_trains_slowly_with_mode_and_exports(quick):
    weights = build_backbone(
        "test_vit", (160, 160), ModelSettings(pretrained=False)
    ).network.state_dict()
    save_file(weights, "vit.safetensors")
    more = {"model.weights": "vit.safetensors", "optimizer.schedule": "constant"}
    result = quick(backbone="test_vit", size="40x24", steps=1, lr=1e-3, settings=more)
    stored = json.loads((result.run / "run.json").read_text())["settings"]
    assert stored["optimizer"]["backbone_factor"] == pytest.approx(0.02)
    after = load_run(result.run).method.classifier.backbone.state_dict()
    key = "blocks.0.attn.qkv.weight"  # Adam's first step is the rate itself
    assert (after[key] - weights[key]).abs().max() == pytest.approx(2e-5, rel=0.01)
    assert export(result.run).max_probability_difference < 1e-4


@pytest.mark.parametrize(
    ("settings", "rate"),
    [({}, 1e-3), ({"optimizer.backbone_factor": 0.1}, 1e-4), ({"model.freeze_backbone": True}, 0)],
)
def test_the_backbones_own_rate(settings, rate, build):
    method, update, batch = build(
        "mode-f", "test_resnet", search="exact", search_steps=1, **settings
    )
    network = method.classifier
    watched = [
        network.backbone.conv1[0].weight,
        network.head.weight,
        network.backbone.bn1.running_mean,
    ]
    before = [tensor.detach().clone() for tensor in watched]
    method.step(batch, update)
    backbone, head, statistics = (
        (a - b).abs().max().item() for a, b in zip(watched, before, strict=True)
    )
    assert (backbone, head) == pytest.approx((rate, 1e-3), rel=0.02)
    assert (statistics > 0) == (rate > 0)


@pytest.mark.parametrize(
    ("name", "size", "channels"),
    [
        ("alexnet", 64, [64, 192, 256]),
        ("test_efficientnet", 32, [16, 24, 32, 48, 64]),
        ("test_convnext", 32, [24, 32, 48, 64]),
        ("mlp-20", 14, []),
    ],
)
def test_insertion_points_of_other_families(name, size, channels, build):
    method, _, batch = build("erm", name, size)
    points = list(method.classifier.insertion_points.values())
    assert [point.channels for point in points] == channels
    assert [maps.shape[1] for maps in method.classifier.maps(batch.images, points)] == channels


def test_frozen_stages_keep_their_weights_and_statistics(build):
    method, update, batch = build("erm", "resnet18", **{"model.freeze_stages": 2})
    backbone = method.train().classifier.backbone
    before = {name: value.clone() for name, value in backbone.state_dict().items()}
    method.step(batch, update)
    moved = {n.split(".")[0] for n, v in backbone.state_dict().items() if not v.equal(before[n])}
    assert moved == {"layer3", "layer4"}
    with pytest.raises(InputError, match="no stage 1 to freeze"):
        build("erm", "mlp-8", **{"model.freeze_stages": 1})
