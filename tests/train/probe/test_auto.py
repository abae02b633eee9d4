import shutil
from collections import Counter
from pathlib import Path

import pytest
from PIL import Image

from modekit.core import InputError, ModekitError, loading
from modekit.train import Candidate, load_run, train_auto
from modekit.train.auto.candidates import choose, judged
from modekit.train.auto.search import Search
from modekit.train.data import dataset
from modekit.train.fit.network import Network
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


def test_a_head_at_the_ceiling_spares_the_network(cli, colours):
    for path in colours.rglob("*.png"):
        Image.open(path).resize((72, 48)).save(path)
    small = ["--backbone", "convnet", "--size", 16, "--set", "strength=0.001"]
    done = cli("train", colours, "--auto", "--target", "light", "--out", "run", *small)
    assert "* dinov2" in done.out or "* clip " in done.out
    assert "not trained: another already has 100.0%" in done.out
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
    assert scores(result)["clip"] is scores(result)["clip+dinov2"] is None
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
    runs, fit = [], Network.fit
    monkeypatch.setattr(Network, "fit", lambda *given: runs.append(1) or fit(*given))
    result = train_auto(few_shapes, sources="paint", target="fog", settings=NO_HEADS)
    assert result.held_out_accuracy == result.validation_accuracy
    assert len(runs) == 1 and load_run(result.run).settings.target == "fog"


def test_it_indexes_once_and_decodes_once_for_each_size(colours, encoded, monkeypatch):
    indexed, decoded, index, load = [], Counter(), dataset.index_dataset, loading.load_image
    monkeypatch.setattr(
        dataset, "index_dataset", lambda *a, **k: indexed.append(1) or index(*a, **k)
    )
    monkeypatch.setattr(loading, "load_image", lambda *a: decoded.update([a]) or load(*a))
    result = train_auto(
        colours,
        target="light",
        settings=SMALL | {"size": 24, "steps": 20, "data.near_copies": False},
    )
    assert all(each.held_out_accuracy or "stopped" in each.note for each in result.candidates)
    assert len(indexed) == 1 and set(decoded.values()) == {1} and len(decoded) == 2 * 32 + 16


def test_a_file_adds_a_candidate(cli, colours):
    Path("plain.toml").write_text('method = "erm"\nbackbone = "mlp-16"\nsteps = 60\nlr = 0.01')
    Path("never.toml").write_text("[candidate]\nleast_side = 100")
    added = ["--candidate", "plain.toml", "--candidate", "never.toml", "--set", "beta=0.1"]
    done = cli("train", colours, "--auto", "--no-pretrained", "--steps", 1, *added, "--json").json
    assert [(c["name"], c["chosen"]) for c in done["candidates"]][-1] == ("plain", True)
    assert (load_run().card.method, done["steps"], done["held_out_accuracy"]) == ("erm", 60, 1)
    Path("plain.toml").write_text("seed = 1")
    assert "its own seed" in cli("train", colours, "--auto", "--candidate", "plain.toml").err


@pytest.mark.slow
def test_one_sweep_compares_it_over_two_data_sets(cli, colours, few_shapes, sweeps_in_process):
    shutil.copytree(few_shapes, "shapes")
    options = [word for key, value in SMALL.items() for word in ("--set", f"{key}={value}")]
    options += [
        "--methods",
        "auto,erm,mode-x",
        "--backbone",
        "convnet",
        "--seeds",
        1,
        "--out",
        "out",
    ]
    targets = ["--targets", "light,shapes/fog,paint"]
    assert cli("sweep", colours, "shapes", *options, *targets, "--json").json["finished"] == 9
    assert cli("sweep", colours, *options, "--targets", "light", "--json").json["finished"] == 3
    assert "mist" in cli("sweep", colours, "shapes", *options, "--targets", "light,mist").err
    header = cli("table", "out").out.splitlines()[2].split()
    assert header[:4] == ["method", "colours", "shapes", "mean"]
    rows = cli("table", "out", "--metric", "balanced-accuracy", "--json").json["rows"]
    assert [row["method"] for row in rows] == ["auto", "erm", "mode-x"]
    for row in rows:
        light, fog, paint = (figure["mean"] for figure in row["targets"].values())
        assert row["sets"]["shapes"]["mean"] == pytest.approx((fog + paint) / 2)
        assert row["mean"]["mean"] == pytest.approx((light + (fog + paint) / 2) / 2)
    assert rows[0]["sets"]["colours"]["mean"] == 1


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
        (["--budget", 5], "needs --auto"),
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
