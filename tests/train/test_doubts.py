"""What `train` says of a doubtful data set, and what it makes of unusual images."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from modekit.core import InputError, evaluate
from modekit.core.predictions import Predictions
from modekit.export import export
from modekit.infer import Predictor
from modekit.train import load_run
from modekit.train.data.split import warn_if_chance

TINY = ("--method", "erm", "--backbone", "convnet", "--size", "16", "--steps", "1")


def files(*homes, names=("cat", "dog"), each=3):
    return [f"{home}/{name}/{n}.png" for home in homes for name in names for n in range(each)]


def test_train_reports_all_that_check_does(cli, put):
    root = put(*files("train", names=("left", "right", "ant")), "plots/may/loss.png")
    put(*files("val", names=("left", "right", "bee")), *files("test", names=["fox"]))
    Image.new("RGB", (8, 8), "navy").save(root / "train/ant/cap.png")
    (root / "test/fox/cut.png").touch()
    (root / "review.csv").write_text("path,label\ntrain/ant/0.png,ant\n")
    refused, kept = cli("train", root, *TINY), ("--classes", "bee=*")
    assert refused.status == 2 and "'bee' has no training image" in refused.err
    problems = cli("check", root, *kept, "--json").json["problems"]
    said = cli("train", root, *TINY, *kept).err
    kinds = {"stray-folder", "unused-table", "missing-class", "mirrored-classes", "blank"}
    assert {problem["kind"] for problem in problems} == {*kinds, "unreadable"}
    said = "".join(said.split())
    unsettled = (problem for problem in problems if problem["kind"] != "mirrored-classes")
    assert all("".join(problem["message"].split()) in said for problem in unsettled)
    assert "Classes:ant,bee,left,right" in said
    assert "mirror" not in cli("train", root, *TINY, *kept, "--set", "augment.flip=false").err


def test_copies_in_the_test_split_are_counted(cli, put):
    root = put(*files("train"), "test/cat/new.png")
    shutil.copytree(root / "train/dog", root / "test/dog")
    for command in (("check", root), ("train", root, *TINY, "--out", "r"), ("evaluate", "r", root)):
        outcome = cli(*command)
        assert "3 of the 4 " in " ".join((outcome.out + outcome.err).split())


def test_training_twice_from_inside_the_data_set(cli, put, monkeypatch):
    monkeypatch.chdir(put(*files(".")))
    for _ in range(2):
        run = Path(cli("train", ".", *TINY, "--json").json["run"])
        assert json.loads((run / "split.json").read_text())["classes"] == ["cat", "dog"]
    assert cli("check", ".", "--json").json["problems"] == []


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (files("north", "south", "west", names=["cat"]), "south, west have only the class 'cat'"),
        (files(".", names=("cat", os.fsdecode(b"caf\xe9"))), "class's name is not UTF-8"),
        (files("north", os.fsdecode(b"s\xfcd")), "domain's name is not UTF-8"),
    ],
)
def test_what_cannot_give_a_model_is_refused_before_training(names, cause, quick, put):
    with pytest.raises(InputError, match=cause):
        quick(put(*names))
    assert not Path("runs").exists()


def test_a_tables_columns_and_encoding_are_settings(cli, put):
    rows = [f"{name};{'fêlé' if 'cat' in name else 'sain'}" for name in files("x")]
    (put(*files("x")) / "t.csv").write_text("\n".join(["scan;finding", *rows]), "cp1252")
    options = ("--columns", "path=scan,label=finding", "--encoding", "cp1252")
    assert cli("train", "data/t.csv", *TINY, *options, "--out", "r").status == 0
    assert load_run("r").card.classes == ("fêlé", "sain")


@pytest.mark.slow
def test_dim_deep_images_are_learned_under_their_range_and_the_file_keeps_it(quick):
    generator = np.random.default_rng(0)
    for name, axis in (("columns", 0), ("rows", 1)):
        Path("data", name).mkdir(parents=True)
        for n in range(20):
            stripes = np.tile(np.roll(np.arange(16) // 4 % 2, n) * 60, (16, 1)).swapaxes(0, axis)
            values = 7000 + stripes + generator.integers(0, 20, (16, 16))
            Image.fromarray(values.astype(np.uint16)).save(f"data/{name}/{n}.tif")
    run = quick("data", method="erm", steps=40, settings={"data.pixel_range": "7000,7080"}).run
    model = Predictor(export(run).path)
    assert (model.card.pixel_range, model.card.format) == ((7000, 7080), 2)
    assert evaluate(model, "data").accuracy > 0.9
    assert load_run(quick("data", init=run, steps=1).run).card.pixel_range == (7000, 7080)


@pytest.mark.parametrize(
    ("labels", "predicted", "doubted"),
    [
        ([0] * 95 + [1] * 5, [0] * 100, True),
        ([0, 1] * 50, [0, 1] * 27 + [1, 0] * 23, True),
        ([0, 1] * 50, [0, 1] * 35 + [1, 0] * 15, False),
        ([0] * 95 + [1] * 5, [0] * 85 + [1] * 15, False),
        ([0, 1], [0, 1], False),
    ],
)
def test_a_score_no_better_than_chance(labels, predicted, doubted, monkeypatch):
    said = []
    monkeypatch.setattr("modekit.core.console.log.warning", lambda *words: said.append(words))
    warn_if_chance(Predictions.of(np.eye(2, dtype=np.float32)[predicted], np.array(labels)))
    assert bool(said) == doubted


@pytest.mark.parametrize("content", ["{}", "[]", '{"format": 1}'])
@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("run.json", "export run"),
        ("card.json", "export run"),
        ("split.json", "export run"),
        ("result.json", "train data --out run --resume"),
    ],
)
def test_a_damaged_file_of_a_run_is_named(name, command, content, cli, repository):
    shutil.copytree(repository / "tests/fixtures/format-1/run", "run")
    Path("run", name).write_text(content)
    outcome = cli(*command.split())
    assert outcome.status == 2 and name.removesuffix(".json") in outcome.err


def test_a_card_without_sources_predicts_and_diagnoses_nothing(cli, repository, shapes):
    onnx = pytest.importorskip("onnx")
    graph = onnx.load(repository / "tests/fixtures/format-1/model.onnx")
    card = json.loads(graph.metadata_props[0].value) | {"sources": {}}
    onnx.helper.set_model_props(graph, {"modekit": json.dumps(card)})
    onnx.save(graph, "m.onnx")
    assert cli("predict", "m.onnx", shapes / "fog/disc/0000.png").status == 0
    outcome = cli("bound", "m.onnx", "--target", shapes / "fog")
    assert outcome.status == 2 and "does not describe its sources" in outcome.err
