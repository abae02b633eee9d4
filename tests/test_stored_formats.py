"""What a release stored must open for ever. Never make these fixtures again: add newer ones."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import modekit
from modekit.core import InputError, evaluate, formats, load_image
from modekit.core.comparison import compare
from modekit.core.lineage import Lineage
from modekit.core.run import Run
from modekit.export import export
from modekit.infer import Predictor
from modekit.theory import diagnose
from modekit.theory.from_run import bound
from modekit.train import adapt, load_run, train, train_auto
from modekit.train.sweep import sweep, table

FIXTURES = Path(__file__).parent / "fixtures" / "format-1"


@pytest.mark.slow
@pytest.mark.parametrize(
    "opened",
    [
        lambda: load_run(FIXTURES / "run", device="cpu"),
        lambda: Predictor(FIXTURES / "model.onnx", device="cpu"),
        lambda: Predictor(export(FIXTURES / "run", out="again.onnx").path, device="cpu"),
    ],
    ids=["run", "onnx", "exported again"],
)
def test_format_1_gives_its_old_answers(opened, shapes):
    model, expected = opened(), json.loads((FIXTURES / "expected.json").read_text())
    images = np.stack([load_image(FIXTURES / name, model.card.frame) for name in expected])
    np.testing.assert_allclose(model.probabilities(images), list(expected.values()), atol=1e-4)
    assert model.card.classes == ("cross", "disc", "square", "triangle")
    assert diagnose(model, shapes / "paint").nearest == "paint"


@pytest.mark.parametrize(
    ("rule", "draw", "accuracy"), [("validation", 1, 81 / 320), ("oracle", 0, 78 / 320)]
)
def test_a_sweep_of_format_1_gives_its_old_table(rule, draw, accuracy):
    [row] = table(FIXTURES / "sweep", select=rule).rows
    assert (row.chosen[0].draw, row.mean.mean, row.mean.complete) == (draw, accuracy, True)


@pytest.fixture
def old_answers():
    """Copies the runs of several methods here, with their images, and checks a model's answers."""
    shutil.copytree(FIXTURES / "methods", ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())

    def check(name, model, tolerance=1e-4):
        paths = (f"images/paint/{shape}/0.png" for shape in ("cross", "disc"))
        images = np.stack([load_image(path, model.card.frame) for path in paths])
        np.testing.assert_allclose(model.probabilities(images), expected[name], atol=tolerance)

    return check


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "style", "beta"),
    [
        ("ccfp", "FourierStyle", 0),
        ("cnsn", "FourierStyle", 0),
        ("fact", "FourierStyle", 0),
        ("mode-a", "AdaINStyle", 0.4),
        ("renamed", "FourierStyle", 0.6),
    ],
)
def test_each_kind_of_run_opens_and_is_diagnosed(name, style, beta, old_answers, shapes):
    Path("own.py").unlink()
    before = {path: path.read_bytes() for path in Path(name).iterdir()}
    old_answers(name, model := load_run(name, device="cpu"))
    found = bound(model, target=shapes / "fog", samples=10)
    assert (found.style, found.beta) == (style, beta)
    assert before == {path: path.read_bytes() for path in Path(name).iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ccfp", "cnsn"])
def test_inserted_modules_of_format_1_are_exported(name, old_answers):
    old_answers(name, Predictor(export(name).path, device="cpu"))


def test_a_changed_network_of_format_1_still_asks_for_its_code(old_answers):
    with pytest.raises(InputError, match="changes the network"):
        load_run("deeper")
    old_answers("deeper", load_run("deeper", device="cpu", method="own.py:Deeper"))


@pytest.mark.parametrize("name", ["stopped-cnsn", "stopped-fact", "stopped-swad"])
def test_a_stopped_run_of_format_1_ends_where_it_would_have(name, old_answers):
    assert train("images", out=name, resume=True).resumed_from_step == 3
    old_answers(name, load_run(name, device="cpu"), 1e-3)  # another processor rounds otherwise


def test_a_sweep_keeps_what_it_took_over_from_a_parent(old_answers):
    settings = {"init": "fact", "steps": 2, "device": "cpu", "data.cache": "off"}
    asked = {"methods": "erm", "targets": "paint", "seeds": 2, "dry_run": True}
    result = sweep("images", out="sweep-from-parent", settings=settings, **asked)
    assert (result.runs, result.finished) == (2, 1)


def moved_here(version):
    """Copies a release's files here, as to another machine, and checks a model's answers."""
    shutil.copytree(FIXTURES.with_name("format-2") / "images", "images")
    shutil.copytree(FIXTURES.with_name(f"format-{version}"), ".", dirs_exist_ok=True)
    for pattern in ("*/run.json", "*/data.jsonl", "*/.auto/**/*.json"):
        for path in Path().glob(pattern):
            path.write_text(path.read_text().replace("/srv/lab", Path.cwd().as_posix()))
    expected = json.loads(Path("expected.json").read_text())

    def check(name, model=None, tolerance=1e-4):
        paths = [f"images/west/{colour}/0.png" for colour in ("red", "blue")]
        found = [each.probabilities for each in modekit.load(model or name).predict(paths)]
        np.testing.assert_allclose(found, expected[name], atol=tolerance)
        return expected

    return check


@pytest.fixture
def format_2():
    return moved_here(2)


def test_format_2_gives_its_old_answers(format_2):
    for name in ("run", "other-size", "child", "probe", "adapted", "auto"):
        format_2(name)
    format_2("adapted", "adapted.onnx")
    expected = format_2("run", "model.onnx")
    found = diagnose("run", "images/west", labels="labels.csv").labels
    assert [found.images, found.accuracy, *found.interval] == pytest.approx(expected["labels"])
    stored = train_auto("images", out="auto", resume=True).candidates
    assert {each.name: each.held_out_accuracy for each in stored} == expected["auto candidates"]
    assert table("sweep").rows[0].mean.mean == expected["sweep"]


@pytest.mark.slow
def test_stopped_runs_of_format_2_end_where_they_would_have(format_2):
    assert train("images", out="stopped", resume=True).resumed_from_step == 3
    assert adapt(out="stopped-adapt", resume=True).resumed_from_step == 2
    for name in ("stopped", "stopped-adapt"):
        format_2(name, tolerance=1e-3)
    found = train_auto("images", out="stopped-auto", resume=True).candidates
    assert [each.held_out_accuracy for each in found if each.chosen] == [1]


def test_a_stopped_run_with_a_teacher_goes_on_without_it_and_still_names_it(format_2, caplog):
    assert train("images", out="stopped-taught", resume=True).resumed_from_step == 3
    [teacher] = load_run("stopped-taught").card.teachers
    assert teacher.identity == load_run("run").card.identity and "without run" in caplog.text
    assert set(Lineage.at("run").parts) <= set(Lineage.inherited(Run(Path("stopped-taught"))).parts)


@pytest.mark.slow
def test_runs_of_format_2_know_what_they_have_seen(format_2, traced_once):
    with pytest.raises(InputError, match="trained or validated on all 60"):
        evaluate("child", "images/west")
    for model in ("adapted", "adapted.onnx", export("adapted", out="again.onnx").path):
        found = diagnose(model, shutil.copytree("images/west", f"copy of {model}"))
        assert found.adapted and found.check.images == 45
    whole = load_run("adapted").card.adapted[0].labelled
    assert not any(digest.encode() in Path("again.onnx").read_bytes() for digest in whole)
    ours, its = (set(Run(Path(name)).split().validation) for name in ("run", "other-size"))
    assert compare(load_run("run"), load_run("other-size")).images == len(ours & its) < len(ours)
    child = train("images", init="run", target="west", steps=1, seed=5, device="cpu")
    assert set(Run(child.run).split().validation) <= ours


def test_a_sweep_of_format_1_keeps_its_recipe_for_new_methods_too(format_2, sweeps_in_process):
    settings = {"backbone": "test_resnet", "model.pretrained": False, "steps": 2, "batch_size": 4}
    asked = {"methods": "mode-x,erm", "targets": "west", "seeds": 1}
    assert sweep("images", out="sweep", settings=settings, **asked).finished == 2
    added = load_run("sweep/runs/erm_west_seed0_draw0").settings
    assert (added.size, added.optimizer.lr) == ((96, 96), 1e-3)
    assert sweep("images", out="sweep", settings=settings, **asked).finished == 2


@pytest.fixture
def format_3():
    return moved_here(3)


def test_format_3_gives_its_old_answers(format_3):
    for name in ("run", "probe", "auto", "adapted", "added"):
        format_3(name)
    format_3("adapted", "adapted.onnx")
    expected = format_3("run", "model.onnx")
    exported = modekit.load("adapted.onnx")
    assert exported.card.operating_point.threshold == expected["operating point"]
    assert exported.embed(["images/west/red/0.png"]).shape == (1, 12)
    found = diagnose("run", "images/west", labels="labels.csv", history="checks.jsonl").labels
    assert [found.images, found.accuracy, *found.interval] == pytest.approx(expected["labels"])
    assert len(Path("checks.jsonl").read_text().splitlines()) == 2
    stored = train_auto("images", out="auto", resume=True).candidates
    assert {each.name: each.validation_accuracy for each in stored} == expected["auto candidates"]
    assert table("sweep", metric="balanced-accuracy").rows[0].mean.mean == expected["sweep"]


@pytest.mark.slow
def test_stopped_runs_of_format_3_end_where_they_would_have(format_3):
    assert train("images", out="stopped", resume=True).resumed_from_step == 36
    assert adapt(out="stopped-adapt", resume=True).resumed_from_step == 2
    train_auto("images", out="stopped-auto", resume=True)
    for name in ("stopped", "stopped-adapt", "stopped-auto"):
        format_3(name, tolerance=1e-3)


@pytest.mark.slow
def test_runs_of_format_3_know_what_they_have_seen(format_3, traced_once):
    threshold = format_3("adapted")["operating point"]
    again = Predictor(export("adapted", out="again.onnx", recall={"red": 0.8}).path)
    assert again.card.operating_point.threshold == pytest.approx(threshold, abs=1e-4)
    assert evaluate("added", "images/west").images == 10
    assert train(init="added", add="labels.csv", steps=1, device="cpu").steps == 1


def test_a_plain_onnx_file_still_opens_in_every_release(good_run, onnx_file):
    assert Predictor(onnx_file).card.format == 1


def test_a_newer_run_is_refused_by_name(good_run):
    path = Path(shutil.copytree(good_run.run, "run"), "run.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": formats.RUN_FORMAT + 1}))
    with pytest.raises(InputError, match="Install a newer modekit"):
        load_run("run")
