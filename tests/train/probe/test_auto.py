import json
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import modekit
from modekit.core import InputError, ModekitError, loading
from modekit.train import Candidate, load_run, train_auto
from modekit.train.auto import network
from modekit.train.auto.candidates import choose
from modekit.train.auto.search import Search
from modekit.train.data import dataset
from modekit.train.fit.average import Average
from modekit.train.fit.network import Network
from modekit.train.models import backbones
from modekit.train.models.pretrained import DownloadError

SMALL = {"size": 16, "steps": 3, "batch_size": 8, "device": "cpu", "strength": 1e-3}
NO_HEADS = SMALL | {"model.pretrained": False, "backbone": "convnet"}


def scores(result):
    return {each.name: each.held_out_accuracy for each in result.candidates}


def held_out(name, size, *by_source, parts=()):
    scores = dict(zip("abc", by_source, strict=True))
    return Candidate(name, sum(by_source) / 3, 0.02, size, held_out=scores, parts=parts)


@pytest.mark.parametrize(
    ("head", "network", "average", "winner"),
    [
        ((0.95, 0.95, 0.95), (0.93, 0.94, 0.94), (0.95, 0.95, 0.95), "network"),
        ((0.95, 0.95, 0.95), (0.92, 0.92, 0.92), (0.95, 0.96, 0.95), "head"),
        ((0.5, 0.9, 0.7), (0.7, 0.5, 0.6), (0.65, 0.7, 0.65), "head"),
        ((0.5, 0.8, 0.6), (0.8, 0.5, 0.6), (0.75, 0.7, 0.65), "average"),
        ((0.5, 0.5, 0.5), (0.8, 0.7, 0.8), (0.7, 0.62, 0.72), "network"),
        ((0.6, 0.6, 0.6), (0.7, 0.7, 0.7), (0.7, 0.71, 0.7), "network"),
    ],
)
def test_the_choice(head, network, average, winner):
    candidates = [
        held_out("head", 300, *head),
        held_out("network", 40, *network),
        held_out("average", 340, *average, parts=("head", "network")),
        Candidate("unjudged", bytes=1),
    ]
    assert choose(candidates)[0].name == winner


@pytest.mark.parametrize(("average", "winner"), [(1, "average"), (0.9, "average"), (0.8, "head")])
def test_validation_alone_rules_out_only_a_poor_average(average, winner):
    candidates = [
        Candidate("head", bytes=300, validation_accuracy=0.95),
        Candidate("network", bytes=40, validation_accuracy=0.7),
        Candidate("average", bytes=340, validation_accuracy=average, parts=("head", "network")),
    ]
    assert choose(candidates)[0].name == winner


@pytest.fixture
def wide_colours(colours):
    for path in colours.rglob("*.png"):
        Image.open(path).resize((72, 48)).save(path)
    return colours


@pytest.mark.slow
def test_it_shows_each_held_out_source_and_stores_what_it_printed(cli, wide_colours):
    small = ["--backbone", "convnet", "--size", 16, "--steps", 2, "--set", "strength=0.001"]
    done = cli("train", wide_colours, "--auto", "--target", "light", "--out", "run", *small)
    assert re.search(r"dark +100.0%", done.out) and "label 50" not in done.out
    stored = cli("train", wide_colours, "--out", "run", "--resume", "--json").json
    assert [each["name"] for each in stored["candidates"]][:3] == ["clip", "dinov2", "clip+dinov2"]
    assert "not trained" not in done.out, "a good head is no reason to try nothing else"
    assert json.loads(Path("run/result.json").read_text())["held_out_accuracy"] == 1
    assert stored["target_accuracy"] == 1 and not Path("run/.auto").exists()


@pytest.mark.slow
def test_with_one_source_it_averages_a_head_and_the_network(cli, wide_colours, monkeypatch):
    parts, prepare = [], Average.prepare

    def watched(self, *given, **more):
        runs = [load_run(run) for run in self._parts.runs]
        logs = [np.log([p.probabilities for p in r.predict(wide_colours / "light")]) for r in runs]
        parts.extend(factor * each for factor, each in zip(self._parts.factors, logs, strict=True))
        prepare(self, *given, **more)

    monkeypatch.setattr(Average, "prepare", watched)
    small = ["--backbone", "mlp-8", "--size", 8, "--steps", 30, "--set", "data.validation=0.4"]
    done = cli("train", wide_colours, "--auto", "--sources", "dark", "--out", "run", *small)
    assert "no use for" not in done.err and done.err.count("Sources: ") == 1
    assert "* average" in done.out and "nothing is known of a new site" in done.out
    model = modekit.load("run")
    assert model.card.backbone == "clip+dinov2+mlp-8@8x8"
    found = np.log([each.probabilities for each in model.predict(wide_colours / "light")])
    np.testing.assert_allclose(np.diff(found), np.diff(sum(parts)), rtol=0.05, atol=0.05)
    for precision in ("fp32", "int8"):
        assert cli("export", "run", "--precision", precision, "--out", "m.onnx").status == 0
        assert modekit.load("m.onnx").evaluate(wide_colours / "grey").accuracy == 1
    assert cli("train", wide_colours, "--init", "run").status == 0


@pytest.mark.slow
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
    assert result.held_out_accuracy is None and result.candidates[-1].validation_accuracy >= 0
    assert len(runs) == 1 and load_run(result.run).settings.target == "fog"


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize(("score", "stopped"), [(0.9, True), (0.98, False)])
def test_a_network_stops_when_it_lags_by_more_than_the_best_errs(
    colours, score, stopped, monkeypatch
):
    monkeypatch.setattr(network, "accuracies", lambda logits, _: [score] * len(logits))
    result = train_auto(colours, settings=SMALL)
    [own] = (each for each in result.candidates if each.name.startswith("mode-x"))
    assert result.held_out_accuracy == 1 and ("1 of 3 folds" in (own.note or "")) == stopped


@pytest.mark.slow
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


@pytest.mark.slow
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
