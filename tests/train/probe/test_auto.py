import shutil
from pathlib import Path

import pytest

from modekit.core import InputError, ModekitError
from modekit.train import Candidate, load_run, train_auto
from modekit.train.auto import network
from modekit.train.auto.candidates import choose, judged
from modekit.train.auto.search import Search
from modekit.train.models import backbones
from modekit.train.models.pretrained import DownloadError

SMALL = {"size": 16, "steps": 3, "batch_size": 8, "device": "cpu", "strength": 1e-3}
NO_HEADS = SMALL | {"model.pretrained": False, "backbone": "convnet"}


def scores(result):
    return {each.name: each.held_out_accuracy for each in result.candidates}


@pytest.mark.parametrize(("small", "winner"), [(0.885, "small"), (0.875, "large")])
def test_a_tie_goes_to_the_smaller(small, winner):
    candidates = [
        judged("large", [0.9, 0.9], [112, 112], 300, 1),  # its standard error is 0.02
        judged("small", [small] * 2, [450, 450], 40, 1),
        Candidate("unjudged", bytes=1),
    ]
    assert choose(candidates)[0].name == winner


def test_a_head_at_the_ceiling_spares_the_network(cli, colours, monkeypatch):
    monkeypatch.setattr(network, "_TINY_SIDE", 8)
    small = ["--backbone", "convnet", "--size", 16, "--set", "strength=0.001"]
    done = cli("train", colours, "--auto", "--target", "light", "--out", "run", *small)
    assert "* dinov2" in done.out or "* clip " in done.out
    assert "not trained: a head already has 100.0%" in done.out
    stored = cli("train", colours, "--out", "run", "--resume", "--json").json
    assert [each["name"] for each in stored["candidates"]][:3] == ["clip", "dinov2", "clip+dinov2"]
    assert stored["target_accuracy"] == 1 and not Path("run/.auto").exists()


def test_offline_it_goes_on_without_a_backbone(colours, monkeypatch):
    find = backbones.weights_file

    def offline(name, blueprint):
        if name == "clip":
            raise DownloadError("No network.")
        return find(name, blueprint)

    monkeypatch.setattr(backbones, "weights_file", offline)
    result = train_auto(colours, sources="dark,grey", settings=SMALL)
    assert scores(result)["clip"] is None and "clip+dinov2" not in scores(result)
    assert scores(result)["dinov2"] == 1 and load_run().card.backbone == "dinov2"


@pytest.mark.slow
def test_it_resumes_and_the_target_takes_no_part(few_shapes, interrupt_at, quick):
    whole = train_auto(few_shapes, sources="chalk,paint", settings=NO_HEADS)
    shutil.copytree(few_shapes, "data")
    interrupt_at(5)
    with pytest.raises(ModekitError, match="modekit train data --auto --out .* --resume"):
        train_auto("data", sources="chalk,paint", target="fog", settings=NO_HEADS)
    with pytest.raises(InputError, match="seed was 0"):
        train_auto("data", resume=True, settings={"seed": 1})
    Path("data/paint/disc/0000.png").rename("away.png")
    with pytest.raises(InputError, match="images or labels have changed"):
        train_auto("data", resume=True)
    Path("away.png").rename("data/paint/disc/0000.png")
    resumed = train_auto("data", resume=True)
    assert scores(resumed) == scores(whole) and resumed.target_accuracy is not None
    runs = (whole, resumed, quick(sources="chalk,paint"))
    assert len({(each.run / "weights.safetensors").read_bytes() for each in runs}) == 1


def test_with_one_source_the_network_is_trained_once(few_shapes, monkeypatch):
    runs, train = [], network.train
    monkeypatch.setattr(network, "train", lambda *a, **k: runs.append(k) or train(*a, **k))
    result = train_auto(few_shapes, sources="paint", target="fog", settings=NO_HEADS)
    assert result.held_out_accuracy == result.validation_accuracy
    assert len(runs) == 1 and load_run(result.run).settings.target == "fog"


def test_a_spent_budget_cuts_all_that_can_be_cut(shapes, encoded, monkeypatch):
    monkeypatch.setattr(Search, "seconds_left", lambda _: 0)
    result = train_auto(shapes, sources="chalk,paint", budget=1, settings=SMALL)
    assert result.candidates[-1].note == "not trained: the budget is too short"
    assert sum(encoded) < 150, "all 320 images are encoded twice without a budget"


@pytest.mark.parametrize(
    ("words", "fault"),
    [
        (["--auto", "--method", "erm"], "takes no method"),
        (["--auto", "--budget", 0], "minutes above 0"),
        (["--budget", 5], "caps --auto"),
        (["--auto", "--set", "nonsense=1"], "Unknown setting"),
        (["--auto", "--target", "nowhere"], "Unknown domain"),
    ],
)
def test_bad_usage_leaves_nothing_behind(words, fault, cli, few_shapes):
    done = cli("train", few_shapes, *words)
    assert done.status == 2 and fault in done.err and not Path("runs").exists()


def test_plain_training_mentions_it(cli, few_shapes):
    done = cli("train", few_shapes, "--backbone", "convnet", "--size", 16, "--steps", 1)
    assert "--auto" in done.out.splitlines()[-1] and load_run().card.method.startswith("mode")
