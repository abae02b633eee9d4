from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from modekit.train import train
from modekit.train.probe import features


@pytest.fixture(autouse=True)
def _tiny_unless_real(request):
    if "real_names" not in request.fixturenames:
        request.getfixturevalue("tiny_short_names")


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
