import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

from modekit.core import InputError, ModekitError
from modekit.theory.from_run import bound
from modekit.train import explore, load_run
from modekit.train.styles.families.registry import DEFAULT_FAMILIES, FAMILIES, build_families

OWN = """
import torch
from modekit.train import StyleFamily

class Negative(StyleFamily):
    changes = ("colour",)

    def forward(self, images, strength, providers):
        return images.lerp(1 - images, strength)

class Erased(StyleFamily):
    def forward(self, images, strength, providers):
        return images.lerp(torch.rand_like(images), strength)

class Same(StyleFamily):
    def forward(self, images, strength, providers):
        return images

class Grey(StyleFamily):
    def forward(self, images, strength, providers):
        return images.mean(1)
"""


@pytest.fixture(autouse=True)
def _own_families(_own_folder):
    Path("own.py").write_text(OWN)


def restyled(name, images, strength=1.0):
    [family] = build_families([name], images.shape[2:]).values()
    return family(images, torch.full((len(images), 1, 1, 1), strength), images.roll(1, 0))


def last_metrics(result):
    return json.loads((result.run / "metrics.jsonl").read_text().splitlines()[-1])


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("size", [(8, 8), (37, 70)])
def test_blank_grey_and_one_colour_images_stay_finite(name, size):
    colours = torch.tensor([[0, 0, 0], [1, 1, 1], [0.5, 0.5, 0.5], [1, 0, 0]])
    images = colours[..., None, None].expand(-1, -1, *size)
    for strength in (0.0, 0.5, 1.0):
        result = restyled(name, images, strength)
        assert result.shape == images.shape and result.isfinite().all()


@pytest.mark.parametrize("name", DEFAULT_FAMILIES)
def test_a_family_grows_from_nothing_and_draws_for_each_image(name):
    torch.manual_seed(0)
    images = torch.rand(1, 3, 40, 52).repeat(4, 1, 1, 1)
    images[0] **= 3
    changes = []
    for strength in (0.0, 0.5, 1.0):
        torch.manual_seed(1)
        result = restyled(name, images, strength)
        changes.append((result - images).abs().mean())
    assert changes[0] < 1e-4 < changes[1] < changes[2]
    assert not torch.allclose(result[1], result[2], atol=1e-3)


@pytest.mark.parametrize("name", [n for n in FAMILIES if "colour" not in FAMILIES[n].changes])
def test_a_family_that_keeps_colour_keeps_the_order_of_the_channels(name):
    torch.manual_seed(0)
    images = torch.tensor([0.7, 0.4, 0.2]).view(3, 1, 1) + 0.1 * torch.rand(32, 3, 32, 32)
    assert (restyled(name, images).mean((2, 3)).diff(dim=1) < 0).all()


@pytest.mark.parametrize(
    ("keep", "left"),
    [
        ("colour", ("exposure", "blur", "noise", "resolution", "compression")),
        ("texture", ("tones", "exposure", "white-balance", "stain", "background")),
        ("colour, texture", ("exposure",)),
    ],
)
def test_keep_leaves_families_out(keep, left, build):
    assert build("mode-x", keep=keep)[0].explorer.names == left


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"families": "tones,filter"}, "Unknown family 'filter'. Did you mean 'filters'"),
        ({"families": "own.py:Missing"}, "own.py has no class Missing"),
        ({"families": "own.py:Grey"}, "own.py:Grey must return a tensor of its images' shape"),
        ({"families": "tones", "keep": "colour"}, "Each of the families changes the colour"),
        ({"keep": "shape"}, "'orientation' or 'size'"),
        ({"consistency": 1, "share": 0.5}, "share=1"),
    ],
)
def test_bad_settings_are_refused_before_training(settings, cause, quick):
    with pytest.raises(InputError, match=cause):
        quick(method="mode-x", settings=settings, out="run")
    assert not Path("run").exists()


def test_the_search_keeps_each_images_hardest_family(build):
    options = {"search": "fast", "families": "own.py:Negative,own.py:Same", "chain": 1}
    method, _, batch = build("mode-x", **options)
    torch.nn.init.normal_(method.classifier.head.weight, std=20)
    palette = method.explorer.palette(batch.images, batch.domains)
    found = method.explorer.search(method.classifier, palette, batch.labels)
    views = torch.stack([1 - batch.images, batch.images])
    losses = torch.stack(
        [F.cross_entropy(method.classifier(view), batch.labels, reduction="none") for view in views]
    )
    offered = palette.families.any(dim=1).T
    hardest = losses.masked_fill(~offered, -1).argmax(dim=0)
    assert set(hardest.tolist()) == {0, 1} and torch.equal(found.families.argmax(dim=1), hardest)
    torch.testing.assert_close(found.images, views[hardest, torch.arange(len(hardest))])


def test_families_are_drawn_in_proportion_to_their_weights(build):
    method, _, batch = build("mode-x", size=16, images=2000, families="exposure,noise")
    method.explorer.weights.copy_(torch.tensor([3.0, 1.0]))
    drawn = method.explorer.palette(batch.images, batch.domains).families
    assert drawn[..., 1].mean() == pytest.approx(0.25, abs=0.03)


def test_a_chain_applies_families_in_turn(build):
    method, _, batch = build("mode-x", images=40, families="own.py:Negative,own.py:Same", chain=2)
    palette = method.explorer.palette(batch.images, batch.domains)
    negatives = 2 * palette.families[:, 0, 0]
    assert set(negatives.tolist()) == {0, 1, 2}
    expected = torch.where(negatives[:, None, None, None] == 1, 1 - batch.images, batch.images)
    torch.testing.assert_close(palette.corner(1), expected)


def test_consistency_adds_the_jensen_shannon_divergence(build):
    options = {
        "families": "own.py:Negative",
        "consistency": 3,
        "share": 1,
        "beta": 0.25,
        "chain": 1,
    }
    method, _, batch = build("mode-x", **options)
    torch.nn.init.normal_(method.classifier.head.weight, std=5)
    logits = [method.classifier(images) for images in (batch.images, 1 - batch.images)]
    clean, explored = (F.cross_entropy(view, batch.labels) for view in logits)
    first, second = (view.softmax(1) for view in logits)
    entropies = [torch.special.entr(p).sum(1).mean() for p in (first, second, (first + second) / 2)]
    divergence = entropies[2] - (entropies[0] + entropies[1]) / 2
    assert 1e-3 < divergence < math.log(2)
    torch.testing.assert_close(
        method.loss(batch)["loss"], 0.75 * clean + 0.25 * explored + 3 * divergence
    )


@pytest.fixture
def colours(tmp_path):
    """Two classes that differ in colour alone."""
    random = np.random.default_rng(0)
    for name, colour in {"ripe": (200, 60, 40), "unripe": (60, 160, 40)}.items():
        (tmp_path / "fruit" / name).mkdir(parents=True)
        for number in range(60):
            pixels = random.normal(colour, 12, (16, 16, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(tmp_path / "fruit" / name / f"{number}.png")
    return tmp_path / "fruit"


@pytest.mark.slow
def test_a_family_that_destroys_the_label_is_weakened_and_named(cli, colours):
    command = ["train", colours, "--method", "mode-x", "--backbone", "convnet", "--size", 16]
    command += ["--steps", 60, "--batch-size", 8, "--set", "data.validation=0.5", "--json"]
    outcome = cli(
        *command,
        "--set",
        "families=own.py:Erased,own.py:Same",
        "--set=chain=1",
        "--set=augment.keep_colour=false",
        "--select-by",
        "last",
    )
    explorer = load_run(outcome.json["run"], method="mode-x").explorer()
    erased, same = explorer.strengths
    assert erased < 0.95 and same == 1 and explorer.weights[0] > explorer.weights[1]
    [warning] = [line for line in outcome.err.splitlines() if "near chance" in line]
    assert "own.py:Erased" in warning and "Same" not in warning and "keep=colour" in warning


@pytest.mark.slow
def test_a_run_logs_draws_and_measures_its_families(quick, shapes):
    result = quick(shapes, method="mode-x", target="fog")
    logged = last_metrics(result)
    assert sum(logged[f"chosen/{name}"] for name in DEFAULT_FAMILIES) == pytest.approx(1)
    model = load_run(result.run, device="cpu")
    assert model.explorer().names == DEFAULT_FAMILIES
    assert Image.open(explore(model, images=1).path).width == 130 * (len(DEFAULT_FAMILIES) + 2)

    explored = bound(model, target="fog", samples=16, network_samples=16).explored
    assert explored.slots[-len(DEFAULT_FAMILIES) :] == DEFAULT_FAMILIES
    assert explored.min_distance < explored.mode_f_min_distance
    assert 0 < explored.mode_f_distance != explored.distance


def test_a_family_from_a_file_is_not_imported_unasked_and_may_not_change(
    quick, cli, interrupt_at, few_shapes
):
    recipe = {"method": "mode-x", "settings": {"families": "tones,own.py:Negative"}}
    quick(out="run", **recipe)
    assert load_run("run", method="mode-x").explorer().names == ("tones", "own.py:Negative")
    interrupt_at(1)
    with pytest.raises(ModekitError, match="Stopped"):
        quick(out="stopped", **recipe)
    Path("own.py").write_text(OWN + "open('imported', 'w').close()")
    assert "needs its code" in cli("explore", "run", "--images", 1).err
    assert not Path("imported").exists()
    assert "own.py:Negative" in cli("train", few_shapes, "--out", "stopped", "--resume").err
