"""No score is on images that a model, its parents or its teachers have seen."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from modekit.core import InputError, evaluate, label
from modekit.core.comparison import compare
from modekit.core.run import Run
from modekit.export import export
from modekit.infer import Predictor
from modekit.theory import diagnose
from modekit.train import adapt, load_run
from modekit.train.adaptation import run as adapting
from modekit.train.sweep import sweep

SHORT = {"steps": 2, "batch_size": 8, "device": "cpu", "optimizer.lr": 1e-6}


def files(run, validating):
    split = Run(run).split()
    return {f for row, f in enumerate(split.files) if (row in split.validation) == validating}


@pytest.mark.slow
def test_the_split_is_the_same_at_every_size(quick, shapes):
    small, large = (quick(shapes, method="erm", size=size, steps=1).run for size in (16, 24))
    assert files(small, True) == files(large, True)


@pytest.mark.slow
def test_what_an_ancestor_learned_never_validates(quick, good_run, shapes):
    child = quick(shapes, target="fog", seed=1, size=32, method="mode-f", init=good_run.run)
    assert files(child.run, True) <= files(good_run.run, True) and child.target_accuracy


@pytest.mark.slow
def test_a_domain_that_an_ancestor_learned_is_never_scored(quick, good_run, shapes, caplog):
    shutil.copytree(shapes, "data")
    Path("data/paint").rename("data/renamed")
    parent = shutil.copytree(good_run.run, "parent")
    child = quick("data", target="renamed", size=32, method="mode-f", init=parent)
    assert child.target_accuracy is None and "learned from renamed" in caplog.text
    shutil.rmtree(parent)
    assert quick("data", target="renamed", size=32, init=child.run).target_accuracy is None
    with pytest.raises(InputError, match="trained or validated on all 160"):
        evaluate(child.run, "data/renamed")
    assert diagnose(child.run, "data/renamed").check is None


@pytest.mark.slow
def test_a_sweep_refuses_a_target_that_its_parent_learned(good_run, shapes, sweeps_in_process):
    settings = {"init": good_run.run, **SHORT}
    done = sweep(shapes, out="out", methods="erm", targets="paint,fog", seeds=1, settings=settings)
    [failure] = done.failures
    assert done.finished == 1 and "learned from paint" in failure.message


@pytest.mark.slow
def test_copies_are_left_out_whatever_their_format(good_run, shapes, cli, traced_once):
    shutil.copytree(shapes / "fog", "mixed")
    for path in sorted(shapes.glob("paint/disc/*.png"))[:30]:
        Image.open(path).save(f"mixed/disc/{path.stem}.bmp")
    found = evaluate(good_run.run, "mixed")
    assert (found.accuracy, found.images, found.trained_on) == (good_run.target_accuracy, 160, 30)
    assert cli("evaluate", good_run.run, "mixed", "--include-seen", "--json").json["images"] == 190
    assert diagnose(good_run.run, "mixed").check.images == 160
    with pytest.raises(InputError, match="trained or validated on all"):
        export(good_run.run, out="model.onnx", accuracy=0.5, labelled=shapes / "paint")


@pytest.mark.slow
def test_models_with_different_splits_are_compared_on_what_neither_learned(good_run, quick, shapes):
    other = quick(shapes, target="fog", method="erm", seed=1, settings={"data.validation": 0.5}).run
    shared = files(good_run.run, True) & files(other, True)
    for file in shared:
        (Path("shared") / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(shapes / file, Path("shared") / file)
    found = compare(load_run(good_run.run), load_run(other))
    expected = [
        evaluate(run, "shared", include_seen=True).accuracy for run in (good_run.run, other)
    ]
    assert (found.images, [found.accuracy, found.other]) == (len(shared), expected)


@pytest.fixture
def adapted(good_run, shapes, fill_in):
    site = shutil.copytree(shapes / "fog", "lab/images")
    label(good_run.run, site)
    result = adapt(good_run.run, target=site, labels=fill_in(), settings={"steps": 0})
    assert result.kept == "adapted"
    return result.run


def learned_labels(run):
    parts = json.loads((run / "lineage.json").read_text())["parts"]
    site = [zip(part["ids"], part["uses"], strict=True) for part in parts if part["site"]]
    return {image for pairs in site for image, use in pairs if use == 1}


def test_adapting_again_holds_out_no_label_that_was_learned(adapted, shapes, fill_in):
    label(adapted, "lab/images", count=30)
    again = adapt(adapted, labels=fill_in(rows=range(50, 80)), settings={"steps": 0})
    assert len(learned_labels(adapted)) == 50 and again.after.site_labels == 30
    assert len(learned_labels(again.run)) == (80 if again.kept == "adapted" else 50)


@pytest.mark.slow
def test_an_adapted_site_is_known_by_its_images(adapted, shapes, traced_once):
    file = export(adapted, out="model.onnx").path
    copy, namesake = shutil.copytree("lab/images", "copy"), Path("other/images")
    namesake.mkdir(parents=True)
    for number, path in enumerate(shapes.glob("fog/*/*.png")):
        Image.fromarray(np.array(Image.open(path))[::-1]).save(namesake / f"{number}.png")
    for model in (load_run(adapted), Predictor(file)):
        found = diagnose(model, copy, labels="labels.csv")
        assert found.adapted and (found.labels.images, found.labels.coverage) == (50, 0.95)
        assert not diagnose(model, namesake).adapted
    split, content = Run(adapted).split(), file.read_bytes()
    listed = [*split.ids, *split.digests, *learned_labels(adapted)]
    assert not any(text.encode() in content for text in listed)


@pytest.mark.slow
def test_the_slower_of_two_adaptations_does_not_take_the_others_result(good_run, monkeypatch):
    read_site = adapting.read_site

    def overtaken(*arguments):
        monkeypatch.setattr(adapting, "read_site", read_site)
        adapt(good_run.run, out="out", settings=SHORT)
        return read_site(*arguments)

    monkeypatch.setattr(adapting, "read_site", overtaken)
    with pytest.raises(InputError, match="already holds a run"):
        adapt(good_run.run, out="out", settings=SHORT | {"steps": 3})
    assert Run(Path("out")).manifest().adapt["given"]["steps"] == 2
