"""`--init`: a run that starts from another."""

import json
from pathlib import Path

import pytest
import torch

from modekit.core import InputError, ModekitError
from modekit.train import load_run, train

SHORT = {"steps": 2, "batch_size": 8, "device": "cpu"}


@pytest.fixture
def child(few_shapes):
    def settings_of(parent, **changes):
        return load_run(train(few_shapes, init=parent, **SHORT | changes).run).settings

    return settings_of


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


def test_training_that_helps_replaces_the_parent(quick, shapes):
    parent = quick(shapes, method="erm", steps=1)
    result = quick(shapes, init=parent.run, steps=60, lr=3e-3, batch_size=16)
    assert result.kept_step > 0 and result.validation_accuracy > parent.validation_accuracy


def test_a_parent_that_lacks_a_class_does_not_compete(good_run, put):
    data = put(*(f"{name}/{n}.png" for name in ("disc", "star") for n in range(4)))
    result = train(data, init=good_run.run, lr=0.3, **SHORT)
    assert json.loads((result.run / "metrics.jsonl").read_text().splitlines()[0])["step"] > 0


def test_it_says_what_differs(quick, cli, few_shapes):
    command = ["train", few_shapes, "--init", quick(method="erm").run, "--steps", 1]
    same, other = cli(*command).err, cli(*command, "--method", "rsc", "--seed", 1).err
    assert "optimizer.lr was 0.001, and is now 0.0001" in same
    assert "method was erm, and is now rsc" in other and "method was" not in same
