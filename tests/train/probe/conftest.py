import json
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from modekit.train import train
from modekit.train.config.settings import ModelSettings
from modekit.train.models import pretrained
from modekit.train.models.backbones import build_backbone
from modekit.train.probe import features

SMALL = {"patch_size": 8, "embed_dim": 64, "depth": 1, "num_heads": 1}


def describe(folder, architecture, **config):
    config |= {"input_size": [3, 16, 16], "fixed_input_size": True, "license": "mit"}
    document = {"architecture": architecture, "model_args": SMALL, "pretrained_cfg": config}
    (folder / "config.json").write_text(json.dumps(document))
    return f"local-dir:{folder}"


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    """A random CLIP with both towers, and the name under which timm finds it."""
    folder = tmp_path_factory.mktemp("clip")
    torch.manual_seed(0)
    vision = {"image_size": 16, "patch_size": 8, "width": 64, "layers": 1}
    text = {"width": 64, "heads": 1, "layers": 1}
    model = open_clip.CLIP(32, vision, text, quick_gelu=True).eval()
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    notes = ["natively QuickGELU, use quickgelu model variant for original results"]
    more = {"notes": notes, "num_classes": 32, "classifier": "head"}
    return model, describe(folder, "vit_base_patch32_clip_224", **more)


@pytest.fixture(scope="session")
def tiny_dinov2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dinov2")
    name = describe(folder, "vit_small_patch14_dinov2", mean=[0.5] * 3, num_classes=0)
    torch.manual_seed(0)
    network = build_backbone(name, (16, 16), ModelSettings(pretrained=False)).network
    torch.nn.init.ones_(network.blocks[0].ls1.gamma)
    save_file(network.state_dict(), folder / "model.safetensors")
    return name


@pytest.fixture(autouse=True)
def _tiny_short_names(tiny_clip, tiny_dinov2, monkeypatch, request):
    if "real_names" not in request.fixturenames:
        monkeypatch.setitem(pretrained.SHORT_NAMES, "clip", tiny_clip[1])
        monkeypatch.setitem(pretrained.SHORT_NAMES, "dinov2", tiny_dinov2)
        monkeypatch.setattr("modekit.train.models.backbones._LARGEST_SIDE", 16)


@pytest.fixture
def real_names():
    """`clip` and `dinov2` keep their meaning."""


@pytest.fixture
def encoded(monkeypatch, tmp_path):
    """The sizes of the batches that are encoded, into an empty cache. Test images are left out."""
    sizes, encode = [], features.encode

    def counted(member, images):
        sizes.extend([len(images)] * (len(images) > 1))
        return encode(member, images)

    monkeypatch.setattr(features, "encode", counted)
    monkeypatch.setenv("MODEKIT_CACHE", str(tmp_path / "cache"))
    return sizes


@pytest.fixture
def probe(few_shapes):
    def run(data=few_shapes, settings=(), **changes):
        recipe = {"method": "probe", "backbone": "dinov2", "device": "cpu"}
        return train(data, settings={"strength": 1e-3, **dict(settings)}, **recipe | changes)

    return run


@pytest.fixture
def colours():
    """Three domains, in which a random backbone can tell red from blue."""
    generator = np.random.default_rng(0)
    for domain, level in (("dark", 60), ("grey", 100), ("light", 140)):
        for name, channel in (("red", 0), ("blue", 2)):
            Path("colours", domain, name).mkdir(parents=True)
            for number in range(8):
                pixels = generator.integers(level, level + 40, (16, 24, 3), np.uint8)
                pixels[..., channel] += 70
                Image.fromarray(pixels).save(f"colours/{domain}/{name}/{number}.png")
    return Path("colours")
