import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from modekit.core import InputError, ModekitError, evaluate, label
from modekit.core.data.site import open_site
from modekit.core.labelling.read import read_labels
from modekit.core.lineage import Lineage
from modekit.export import export
from modekit.infer import Predictor
from modekit.theory import diagnose
from modekit.theory.from_run import bound
from modekit.train import Batch, Setup, adapt, load_run, train
from modekit.train.adaptation.evidence import Evidence, harm
from modekit.train.adaptation.method import Adaptation
from modekit.train.adaptation.request import AdaptOptions
from modekit.train.adaptation.site import read_site
from modekit.train.methods.registry import resolve
from modekit.train.styles.families.appearance import Fourier
from modekit.train.sweep import sweep

SHORT = {"steps": 3, "batch_size": 8, "device": "cpu"}


@pytest.fixture(autouse=True)
def _blank_curves(monkeypatch):
    for module in ("fit.network", "adaptation.network"):
        monkeypatch.setattr(f"modekit.train.{module}.save_curves", lambda *_: None)


@pytest.fixture(scope="module")
def adapted(good_run, tmp_path_factory):
    settings = {"steps": 50, "batch_size": 32, "device": "cpu"}
    return adapt(good_run.run, out=tmp_path_factory.mktemp("adapted"), settings=settings)


def weights(run):
    return Path(run, "weights.safetensors").read_bytes()


def test_it_gains_at_the_site_and_says_that_it_was_adapted(adapted, good_run, shapes):
    model = load_run(adapted.run)
    scored = evaluate(model, shapes / "fog")
    assert scored.accuracy > good_run.target_accuracy and scored.adapted_to == ("fog",)
    assert (adapted.kept, adapted.target_accuracy) == ("adapted", None)
    assert adapted.before.source_accuracy == good_run.validation_accuracy
    assert adapted.notes == ["Without --labels, the accuracy at the site was not checked."]
    assert model.card.adapted[0].parent == good_run.run.name
    assert diagnose(model, shapes / "fog").adapted and not diagnose(model, shapes / "paint").adapted


def test_the_terms_before_and_after(adapted, good_run):
    found, parent = (
        bound(each.run, samples=40, network_samples=32) for each in (adapted, good_run)
    )
    assert (found.parent.bound, found.parent.restyled_risk) == (parent.bound, parent.restyled_risk)
    assert found.explored.min_distance < found.parent.min_distance / 2
    assert found.restyled_risk.risk < parent.restyled_risk.risk


def test_no_table_takes_it_for_unseen(adapted, quick, shapes, sweeps_in_process):
    asked = {"methods": "erm", "targets": "fog", "seeds": 1}
    done = sweep(shapes, out="sweep", settings={"init": adapted.run, "steps": 1}, **asked)
    assert not done.finished and "adapted to fog" in done.failures[0].message
    assert load_run(quick(teacher=adapted.run).run).card.adapted_to == ("fog",)
    assert load_run(quick(init=adapted.run, size=32).run).card.adapted_to == ("fog",)


def test_the_sites_images_are_the_providers(good_run, monkeypatch):
    seen, forward = [], Fourier.forward
    monkeypatch.setattr(
        Fourier, "forward", lambda *given: seen.append(given[1:]) or forward(*given)
    )
    adapt(good_run.run, settings=SHORT | {"families": "fourier", "augment.jitter": 0})
    for images, _, providers in seen[1:7:2]:  # the first tries the family, and the site's follow
        assert providers.std(dim=(2, 3)).max() < 0.11 < images.std(dim=(2, 3)).max()


def test_the_folders_labels_are_never_read(good_run, shapes):
    Path("flat").mkdir()
    for number, path in enumerate((shapes / "fog").rglob("*.png")):
        shutil.copy(path, f"flat/{number}.png")
    runs = (adapt(good_run.run, target=site, settings=SHORT).run for site in ("fog", "flat"))
    assert len(set(map(weights, runs))) == 1


def test_labels_are_split_between_training_and_the_check(cli, good_run, shapes, fill_in):
    model, fog = load_run(good_run.run), shapes / "fog"
    label(model, fog)
    site = open_site(fog, model.card.classes, 0)
    given = read_labels(fill_in(), site, model.card.classes)
    images = read_site(site, given, model.card.frame, 2000, None, "none", Lineage())
    assert len(images.labelled(images.held_out)) == 25 and not {*images.draws()} & {
        *images.held_out
    }

    done = cli("adapt", good_run.run, "--labels", "labels.csv", "--steps", 2, "--json").json
    paths = [images.dataset.path(row) for row in images.labelled(images.held_out)]
    Path("held-out.csv").write_text(
        "path,label\n" + "".join(f"{p},{Path(p).parent.name}\n" for p in paths)
    )
    assert done["before"]["site_accuracy"] == evaluate(model, "held-out.csv").accuracy
    found = diagnose(load_run(done["run"]), fog, labels="labels.csv").labels
    assert (found.images, found.coverage) == (25, 0.95)
    assert found.accuracy == done["after"]["site_accuracy"]


def test_it_keeps_the_parent_where_it_did_harm(cli, good_run):
    done = cli("adapt", good_run.run, "--steps", 3, "--set", "lr=0.5", "--out", "run")
    assert "Kept the parent, as the sources' validation accuracy fell" in done.out
    assert weights("run") == weights(good_run.run) and load_run("run").card.method == "erm"
    assert cli("adapt", "--out", "run", "--resume", "--json").json["kept"] == "parent"


@pytest.mark.parametrize(("lost", "gained", "worse"), [(4, 0, True), (3, 2, False), (1, 0, False)])
def test_the_held_out_labels_decide(lost, gained, worse):
    before = np.array([True] * lost + [False] * gained + [True] * 10)
    after = np.array([False] * lost + [True] * gained + [True] * 10)
    assert bool(harm(*(Evidence(None, right, right[:0]) for right in (before, after)))) == worse


def test_a_teacher_counts_only_if_it_is_good(good_run, mode_run, onnx_file):
    alone, useless, taught = (
        adapt(good_run.run, teacher=teacher, settings=SHORT).run
        for teacher in (None, mode_run.run, onnx_file)
    )
    assert weights(alone) == weights(useless) != weights(taught)
    assert load_run(useless).card.teachers == ()
    assert load_run(taught).card.teachers[0].identity == load_run(good_run.run).card.identity


@pytest.mark.parametrize(("threshold", "own"), [(0.5, 0.25), (0.9, 0)])
def test_what_each_image_of_the_site_learns(threshold, own):
    settings = resolve({"method": "mode-x", "backbone": "convnet"})
    setup, options = Setup(settings, (16, 16), 2, 1, False), AdaptOptions(threshold=threshold)
    method = Adaptation(setup, options, 0.75, False)
    method.classifier.head.weight.data.zero_()
    method.classifier.head.bias.data = torch.tensor([0.8, 0.2]).log()
    answers = {"teacher": torch.tensor([[0.4, 0.6]] * 2)}
    batch = Batch(torch.rand(2, 3, 16, 16), torch.tensor([-1, 0]), torch.ones(2), cached=answers)
    torch.testing.assert_close(method._targets(batch), torch.tensor([[0.3 + own, 0.45], [1, 0]]))


def test_it_resumes_exactly(good_run, shapes, interrupt_at):
    shutil.copytree(shapes / "fog", "site")
    whole = adapt(good_run.run, target="site", settings=SHORT)
    interrupt_at(2)
    with pytest.raises(ModekitError, match="modekit adapt --out run --resume"):
        adapt(good_run.run, target="site", settings=SHORT, out="run")
    with pytest.raises(InputError, match="steps was 3"):
        adapt(out="run", resume=True, settings={"steps": 4})
    with pytest.raises(InputError, match="Resume it with 'modekit adapt'"):
        train(shapes, out="run", resume=True)
    Path("site/disc/0000.png").rename("away.png")
    with pytest.raises(InputError, match="images have changed"):
        adapt(out="run", resume=True)
    Path("away.png").rename("site/disc/0000.png")
    assert adapt(out="run", resume=True).resumed_from_step == 2
    assert weights("run") == weights(whole.run)


@pytest.mark.slow
def test_inserted_modules_are_kept_and_exported(quick, shapes, monkeypatch):
    monkeypatch.setattr("modekit.train.adaptation.result.harm", lambda *_: None)
    result = adapt(quick(method="cnsn", target="fog").run, target=shapes / "fog", settings=SHORT)
    assert len(load_run(result.run).method.classifier.inserted) == 4
    assert Predictor(export(result.run).path).card.adapted_to == ("fog",)


def test_without_the_sources(good_run, shapes, onnx_file):
    manifest = Path(shutil.copytree(good_run.run, "parent"), "run.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"data": "gone"}))
    with pytest.raises(InputError, match="--data. Without them, .* --teacher or from --labels"):
        adapt("parent", target=shapes / "fog")
    result = adapt("parent", target=shapes / "fog", teacher=onnx_file, settings=SHORT, out="run")
    assert result.before.source_accuracy is result.validation_accuracy is None
    assert "on the sources was not checked" in result.notes[-1]
    assert adapt(out="run", resume=True).notes == result.notes
    assert adapt("parent", data=shapes, settings=SHORT).before.source_accuracy


def test_bad_input_leaves_nothing_behind(good_run, quick, put, onnx_file):
    other = quick(put(*(f"a/{name}/{n}.png" for name in "xy" for n in range(3))), out="other").run
    Path("empty").mkdir()
    Path("labels.csv").write_text("path,label\nfog/disc/0000.png,star\n")
    for changes, fault in [
        ({"teacher": other}, "lacks the classes cross"),
        ({"target": "empty"}, "no images"),
        ({"target": "data"}, "has 6 images"),
        ({"labels": "labels.csv"}, "Unknown class 'star'"),
        ({"settings": {"backbone": "resnet18"}}, "does not let you set backbone"),
        ({"settings": {"threshold": 2}}, "Bad setting: threshold"),
        ({"run": onnx_file}, "is not a run"),
        (
            {"run": quick(method="arm", out="arm", settings={"context_width": 4}).run},
            "cannot fine-tune",
        ),
    ]:
        with pytest.raises(InputError, match=fault):
            adapt(**{"run": good_run.run} | changes)
    assert not Path("runs").exists()
