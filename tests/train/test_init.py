"""`--init`: a run that starts from another."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch

from modekit.core import InputError, ModekitError, evaluate
from modekit.core.run import Run
from modekit.train import load_run, train

SHORT = {"steps": 2, "batch_size": 8, "device": "cpu"}


@pytest.fixture
def child(few_shapes):
    def settings_of(parent, **changes):
        return load_run(train(few_shapes, init=parent, **SHORT | changes).run).settings

    return settings_of


@pytest.mark.slow
def test_the_method_the_freezing_and_a_gentler_rate_are_taken_over(quick, child):
    own = {"alpha": 0.7, "model.freeze_backbone": True, "augment.flip": False, "lr": 0.003}
    parent = quick(method="mixup", settings=own).run
    taken = child(parent, out="child")
    assert (taken.method, taken.options["alpha"], taken.optimizer.lr) == ("mixup", 0.7, 0.0003)
    assert taken.model.freeze_backbone and not taken.augment.flip
    assert child("child").optimizer.lr == 0.0003

    given = child(parent, method="erm", lr=0.01, settings={"model.freeze_backbone": False})
    assert (given.method, given.optimizer.lr, given.model.freeze_backbone) == ("erm", 0.01, False)
    assert child(parent, method="ccfp").model.freeze_batch_norm


def test_the_method_gives_way_to_a_single_source_but_to_no_option(quick, child):
    parent = quick(method="irm").run
    assert child(parent, sources="fog").method == "mode-x"
    with pytest.raises(InputError, match="Unknown setting 'beta'"):
        child(parent, settings={"beta": 0.5})


@pytest.mark.slow
@pytest.mark.parametrize("swad", [False, True])
def test_a_ruinous_rate_leaves_the_parent(swad, good_run, shapes, interrupt_at):
    recipe = SHORT | {"target": "fog", "init": good_run.run, "lr": 0.3, "swad": swad, "out": "run"}
    interrupt_at(1)
    with pytest.raises(ModekitError):
        train(shapes, settings={"data.validation": 0.3}, **recipe)
    result = train(shapes, out="run", resume=True)
    first, *_, last = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    assert (first["step"], first["validation_accuracy"]) == (0, good_run.validation_accuracy)
    assert last["validation_accuracy"] < 0.5
    assert (result.kept_step, result.averaged_from_step) == (0, None)
    assert result.target_accuracy == good_run.target_accuracy
    old, new = (load_run(run).method.classifier.state_dict() for run in (good_run.run, "run"))
    torch.testing.assert_close(new, old, rtol=0, atol=0)


@pytest.mark.slow
def test_training_that_helps_replaces_the_parent(quick, shapes):
    parent = quick(shapes, method="erm", steps=1)
    result = quick(shapes, init=parent.run, steps=60, lr=3e-3, batch_size=16)
    assert result.kept_step > 0 and result.validation_accuracy > parent.validation_accuracy


def test_a_parent_that_lacks_a_class_does_not_compete(good_run, put):
    data = put(*(f"{name}/{n}.png" for name in ("disc", "star") for n in range(4)))
    result = train(data, init=good_run.run, lr=0.3, **SHORT)
    assert json.loads((result.run / "metrics.jsonl").read_text().splitlines()[0])["step"] > 0


@pytest.mark.slow
def test_it_says_what_differs(quick, cli, few_shapes):
    command = ["train", few_shapes, "--init", quick(method="erm").run, "--steps", 1]
    same, other = cli(*command).err, cli(*command, "--method", "rsc", "--seed", 1).err
    assert "optimizer.lr was 0.001, and is now 0.0001" in same
    assert "method was erm, and is now rsc" in other and "method was" not in same


def learned(run):
    split = Run(run).split()
    columns = split.files, split.labels, split.domains
    return {
        Path(file).resolve(): (split.classes[label], split.domain_names[domain])
        for file, label, domain in zip(*columns, strict=True)
    }


@pytest.mark.slow
def test_a_labels_file_is_added_and_the_rest_of_its_site_stays_out(good_run, shapes, cli, fill_in):
    cli("label", good_run.run, "--count", 30)
    command = ["train", "--init", good_run.run, "--add", fill_in(rows=range(24)), "--steps", 1]
    done = cli(*command, "--out", "next")
    assert "24 new images of fog" in done.err and "may forget" not in done.err
    domains = Counter(domain for _, domain in learned(Path("next")).values())
    assert domains == dict.fromkeys(good_run.per_domain, 160) | {"fog": 24}
    assert evaluate("next", shapes / "fog").images == 136
    assert "Leave out --target" in cli(*command, "--target", "fog").err


@pytest.mark.slow
def test_added_data_corrects_labels_chains_and_resumes(quick, few_shapes, put, interrupt_at):
    parent = quick(method="erm", sources="paint").run
    wrong = few_shapes / "paint/disc/0000.png"
    Path("fixes.csv").write_text(f"scan,finding\n{wrong},Cross\n")
    ward = put(*(f"{name}/{n}.png" for name in ("disc", "star") for n in range(4)))
    interrupt_at(1)
    with pytest.raises(ModekitError, match="data.jsonl --out a --resume"):
        train(init=parent, add=ward, out="a", **SHORT)
    assert train("a/data.jsonl", out="a", resume=True).resumed_from_step == 1
    columns = {"data.columns": "path=scan,label=finding"}
    found = learned(train(init="a", add=["fixes.csv"], settings=columns, **SHORT).run)
    assert len(found) == 28 and found[wrong] == ("cross", "paint")
    assert found[ward / "star/0.png"] == ("star", "data")


@pytest.mark.slow
def test_adding_needs_a_parent_and_its_data(quick, few_shapes, cli):
    shutil.copytree(few_shapes / "paint", "old/paint")
    parent = quick("old/paint", method="erm").run
    Path("old").rename("moved")
    more = ["--add", few_shapes / "fog", "--steps", 1]
    assert "needs --init" in cli("train", few_shapes, *more).err
    assert "Give DATA" in cli("train", "--init", parent).err
    assert "Give its new place as DATA" in cli("train", "--init", parent, *more).err
    found = cli("train", "moved/paint", "--init", parent, *more, "--json").json
    assert list(found["per_domain"]) == ["fog", "paint"]
    assert "may forget" in cli("train", "--init", parent, *more[1:]).err


@pytest.mark.slow
def test_train_shows_each_class_and_each_source(cli, shapes):
    short = ["--method", "erm", "--backbone", "convnet", "--size", 16, "--steps", 1, "--out", "r"]
    shown = cli("train", shapes, "--target", "fog", *short).out
    result = cli("train", shapes, "--out", "r", "--resume", "--json").json
    assert "tell nothing of a new site" in shown and shown.count("most often taken for") == 2
    for name, (low, high) in result["per_domain_interval"].items():
        assert re.search(
            rf"{name} +{result['per_domain'][name]:.1%} +{low:.1%} to {high:.1%}", shown
        )
    name, score = min(result["target_per_class"].items(), key=lambda item: item[1]["recall"])
    assert score["recall"] < 0.5 and f"It misses most of {name} at the target" in shown[-400:]
