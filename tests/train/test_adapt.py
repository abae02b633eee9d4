import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from modekit.core import InputError, ModekitError, evaluate, label
from modekit.core.centring import Centring, SourceFeatures
from modekit.core.data.shapes import SHAPES, draw_shape
from modekit.core.labelling.scores import SiteScore, interval_with
from modekit.core.linear import logits_of
from modekit.core.loading import decode
from modekit.core.run import Run
from modekit.core.site_predictions import SitePredictions
from modekit.export import export
from modekit.infer import Predictor
from modekit.theory import diagnose
from modekit.theory.from_run import bound
from modekit.train import Batch, Setup, adapt, load_run, train
from modekit.train.adaptation import refit
from modekit.train.adaptation.evidence import Evidence, harm
from modekit.train.adaptation.method import Adaptation
from modekit.train.adaptation.request import AdaptOptions
from modekit.train.adaptation.self_training import SelfTraining
from modekit.train.adaptation.views import normalised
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


@pytest.fixture(scope="module")
def washed(shapes, tmp_path_factory):
    """A site where the parent fails: chalk's shapes, drawn anew, faint and behind a grid."""
    root, random = tmp_path_factory.mktemp("site") / "washed", np.random.default_rng(1)
    grid = 85 * (np.indices((64, 64)) % 16 < 3).any(axis=0)[..., None]
    for number, shape in enumerate(SHAPES * 40):
        (root / shape).mkdir(parents=True, exist_ok=True)
        pixels = np.asarray(draw_shape(shape, "chalk", random)) * 0.4 + 60 + grid
        Image.fromarray(pixels.astype(np.uint8)).save(root / shape / f"{number}.png")
    return root


@pytest.fixture(scope="module")
def proven(good_run, tmp_path_factory):
    """As a teacher that did well on held-out sources."""
    run = Run(shutil.copytree(good_run.run, tmp_path_factory.mktemp("proven") / "run"))
    run.write(Run.CARD, run.card().model_copy(update={"held_out_accuracy": 0.95}))
    return run.path


@pytest.fixture
def centring_any(monkeypatch):
    """The shapes' network stands in for a probe, which would need pretrained weights to be good."""
    why_not = refit.why_not_centre
    monkeypatch.setattr(refit, "why_not_centre", lambda *given: why_not(*given[:2], True))


@pytest.mark.slow
def test_without_labels_a_convolutional_network_stays_as_it_is(good_run, washed):
    result = adapt(good_run.run, target=washed)
    assert "proved safe" in result.notes[0] and weights(result.run) == weights(good_run.run)


def weights(run):
    return Path(run, "weights.safetensors").read_bytes()


@pytest.mark.slow
def test_it_gains_at_the_site_and_says_that_it_was_adapted(adapted, good_run, shapes):
    model = load_run(adapted.run)
    scored = evaluate(model, shapes / "fog")
    assert scored.accuracy >= good_run.target_accuracy and scored.adapted_to == ("fog",)
    assert (adapted.kept, adapted.target_accuracy) == ("adapted", None)
    assert adapted.before.source_accuracy == good_run.validation_accuracy
    assert adapted.notes == ["Without --labels, the accuracy at the site was not checked."]
    assert model.card.adapted[0].parent == good_run.run.name
    assert diagnose(model, shapes / "fog").adapted and not diagnose(model, shapes / "paint").adapted


@pytest.mark.slow
def test_the_terms_before_and_after(adapted, good_run):
    found, parent = (
        bound(each.run, samples=40, network_samples=32) for each in (adapted, good_run)
    )
    assert (found.parent.bound, found.parent.restyled_risk) == (parent.bound, parent.restyled_risk)
    assert found.explored.min_distance < found.parent.min_distance / 2


@pytest.mark.slow
def test_no_table_takes_it_for_unseen(adapted, quick, shapes, sweeps_in_process):
    asked = {"methods": "erm", "targets": "fog", "seeds": 1}
    done = sweep(shapes, out="sweep", settings={"init": adapted.run, "steps": 1}, **asked)
    assert not done.finished and "adapted to fog" in done.failures[0].message
    assert load_run(quick(init=adapted.run, size=32).run).card.adapted_to == ("fog",)


@pytest.mark.slow
def test_the_sites_images_are_the_providers(good_run, monkeypatch):
    seen, forward = [], Fourier.forward
    monkeypatch.setattr(
        Fourier, "forward", lambda *given: seen.append(given[1:]) or forward(*given)
    )
    adapt(good_run.run, settings=SHORT | {"families": "fourier", "augment.jitter": 0})
    for images, _, providers in seen[1:7:2]:  # the first tries the family, and the site's follow
        assert providers.std(dim=(2, 3)).max() < 0.11 < images.std(dim=(2, 3)).max()


@pytest.mark.slow
def test_the_folders_labels_are_never_read(good_run, shapes):
    Path("flat").mkdir()
    for number, path in enumerate((shapes / "fog").rglob("*.png")):
        shutil.copy(path, f"flat/{number}.png")
    runs = (adapt(good_run.run, target=site, settings=SHORT).run for site in ("fog", "flat"))
    assert len(set(map(weights, runs))) == 1


@pytest.mark.slow
def test_all_labels_are_learned_and_scored(cli, good_run, washed, fill_in, traced_once):
    label(good_run.run, washed)
    done = cli(
        "adapt",
        good_run.run,
        "--target",
        washed,
        "--labels",
        fill_in(),
        "--steps",
        0,
        "--out",
        "run",
        "--json",
    )
    before, after = done.json["before"], done.json["after"]
    measured = diagnose(good_run.run, washed, labels="labels.csv")
    assert (before["site_labels"], before["site_accuracy"]) == (50, measured.estimated_accuracy)
    assert sum(each["images"] for each in after["per_class"].values()) == 50
    assert {"parent", "head", "self-trained head"} <= done.json["candidates"].keys()
    scored = evaluate("run", washed)
    assert scored.images == 110 and scored.accuracy > measured.check.accuracy + 0.02
    assert after["site_interval"][0] < scored.accuracy < after["site_interval"][1]
    stored = SitePredictions.of_run(Run(Path("run")))
    assert stored.out_of_fold and stored.predictions.accuracy == after["site_accuracy"]

    shown = cli("export", "run", "--out", "model.onnx").out
    assert f"at washed, cross-validated on 50 labels: {after['site_accuracy']:.1%}" in shown
    assert "Accuracy on the sources" not in shown
    for model in ("run", "model.onnx"):
        assert list(diagnose(model, washed).accuracy_range) == after["site_interval"]
    assert label("run", washed, count=500, out="others.csv").images == 110


@pytest.mark.slow
def test_a_trained_network_competes_on_the_labels_that_it_did_not_learn(good_run, shapes, fill_in):
    label(good_run.run, shapes / "fog")
    result = adapt(good_run.run, labels=fill_in(), settings=SHORT)
    assert "trained, self-trained head" in result.candidates
    assert result.after.site_labels == (25 if result.remedy.startswith("trained") else 50)
    assert len(load_run(result.run).card.adapted[0].labelled) == 50


@pytest.mark.slow
def test_labels_that_mean_nothing_give_no_comfort(cli, good_run, shapes):
    label(good_run.run, shapes / "fog")
    header, *lines = Path("labels.csv").read_text().splitlines()
    names = np.random.default_rng(0).choice(["cross", "disc", "square", "triangle"], 50)
    Path("labels.csv").write_text("\n".join([header, *map(str.__add__, lines, names)]))
    done = cli("adapt", good_run.run, "--labels", "labels.csv", "--steps", 0, "--out", "run")
    assert "To deploy it" not in done.out and "It misses most of" in done.out
    score = SiteScore.of(load_run("run").card)
    assert score.in_doubt and score.interval[0] < 0.25 < score.interval[1]


@pytest.mark.slow
def test_without_labels_it_centres_and_shows_the_mix(
    cli, good_run, washed, traced_once, centring_any
):
    done = cli("adapt", good_run.run, "--target", washed, "--out", "run")
    assert "centred head" in done.out and "Predicted as disc" in done.out
    assert "deploy" not in done.out and "modekit label" in done.out
    assert evaluate("run", washed).accuracy > evaluate(good_run.run, washed).accuracy
    assert load_run("run").card.identity != load_run(good_run.run).card.identity
    assert "No label has checked" in (shown := cli("export", "run").out) and "in doubt" in shown


@pytest.mark.slow
def test_a_skewed_site_like_a_source_keeps_the_parent(good_run, shapes):
    result = adapt(good_run.run, target=shapes / "chalk/disc")
    assert "like a source" in result.notes[0] and weights(result.run) == weights(good_run.run)


@pytest.mark.slow
def test_a_result_that_loses_a_class_is_refused(good_run, shapes, monkeypatch, centring_any):
    head = Centring.head

    def without_a_class(*arguments):
        (found := head(*arguments))[-1, favourite] -= 1000
        return found

    shares = diagnose(good_run.run, shapes / "fog").predicted
    favourite = int(np.argmax(list(shares.values())))
    monkeypatch.setattr(Centring, "head", without_a_class)
    result = adapt(good_run.run)
    assert (
        result.kept == "parent"
        and f"almost never predict {list(shares)[favourite]}" in result.notes[0]
    )


@pytest.mark.slow
def test_the_sites_statistics_undo_a_change_of_exposure(quick, shapes, fill_in):
    settings = {"model.pretrained": False, "precision": "fp32"}
    run = quick(method="erm", target="fog", backbone="test_resnet", settings=settings).run
    parent = load_run(run)
    usual = decode(list(map(str, shapes.glob("paint/*/*.png"))), parent.card.frame).images
    site, expected = usual // 2 + 100, parent.features(usual)
    np.testing.assert_allclose(
        normalised(parent, usual, usual).features(usual), expected, atol=1e-4
    )
    errors = [
        abs(m.features(site) - expected).mean() for m in (parent, normalised(parent, site, usual))
    ]
    assert errors[1] < errors[0] / 2
    label(parent, shapes / "fog", count=20)
    result = adapt(run, target=shapes / "fog", labels=fill_in())
    assert "normalised, self-trained head" in result.candidates


def test_unlabelled_images_correct_a_head_that_few_labels_leave_wrong(monkeypatch):
    """At the site, the classes lie along a direction that is mostly new."""
    random, labels = np.random.default_rng(0), np.arange(600) % 2
    features = random.normal(size=(600, 800)).astype("f4")
    features[:200, :10] += 1.5 * labels[:200, None]
    features[200:, 5:100] += labels[200:, None]
    sources = SourceFeatures(features[:200], labels[:200], np.zeros(200, int), np.arange(200) < 40)
    centring, site, few = Centring(sources, 2), features[200:400], np.arange(6)

    def accuracy():
        head, _ = SelfTraining(site, few, centring).fit(few, labels[few], 2)
        return (logits_of(head, features[400:]).argmax(axis=1) == labels[400:]).mean()

    with_them = accuracy()
    monkeypatch.setattr("modekit.train.adaptation.self_training._UNLABELLED_IMAGES", 0)
    assert with_them > accuracy() + 0.03


@pytest.mark.slow
def test_the_interval_covers_though_the_labels_choose():
    random, covered = np.random.default_rng(0), []
    labels = np.arange(2000) % 3
    features = (random.normal(size=(2000, 30)) + 0.9 * np.eye(3, 30)[labels]).astype("f4")
    sources = SourceFeatures(features[:300], labels[:300], np.zeros(300, int), np.arange(300) < 60)
    site, centring, every = features[300:] + 1, Centring(sources, 3), np.ones(30, bool)
    for _ in range(40):
        rows = random.permutation(200)[:30]
        view = refit.View("", site[:200], random.normal(size=(31, 3)), centring, every)
        chosen, _, logits = refit.choose(
            refit.candidates(view, rows, labels[rows]), labels[rows], every
        )
        low, high = interval_with(int((logits.argmax(axis=1) == labels[rows]).sum()), 30, 0, True)
        truth = (logits_of(chosen.head, site[200:]).argmax(axis=1) == labels[500:]).mean()
        covered.append(low <= truth <= high)
    assert np.mean(covered) >= 0.9


@pytest.mark.slow
def test_training_that_did_harm_is_left_out(cli, good_run, shapes, centring_any):
    asked = ["adapt", good_run.run, "--steps", 3, "--set", "lr=0.5"]
    assert "network was left out, as the sources' validation accuracy fell" in cli(*asked).out
    done = cli(*asked, "--target", shapes / "chalk", "--out", "run")
    assert "Kept the parent, as the sources' validation accuracy fell" in done.out
    assert weights("run") == weights(good_run.run) and load_run("run").card.method == "erm"
    assert cli("adapt", "--out", "run", "--resume", "--json").json["kept"] == "parent"


@pytest.mark.parametrize(("lost", "gained", "worse"), [(4, 0, True), (3, 2, False), (1, 0, False)])
def test_the_held_out_labels_decide(lost, gained, worse):
    before = np.array([True] * lost + [False] * gained + [True] * 10)
    after = np.array([False] * lost + [True] * gained + [True] * 10)
    assert bool(harm(*(Evidence(None, right, right[:0]) for right in (before, after)))) == worse


@pytest.mark.slow
def test_a_teacher_counts_only_if_it_is_good(good_run, proven, onnx_file, caplog, monkeypatch):
    monkeypatch.setattr("modekit.core.console.log.propagate", True)
    monkeypatch.setattr("modekit.train.adaptation.evidence.harm", lambda *_: None)
    alone, useless, taught = (
        adapt(good_run.run, teacher=teacher, settings=SHORT).run
        for teacher in (None, onnx_file, proven)
    )
    assert weights(alone) == weights(useless) != weights(taught)
    assert load_run(useless).card.teachers == () and "never scored on held-out" in caplog.text
    assert load_run(taught).card.teachers[0].identity == load_run(good_run.run).card.identity


@pytest.mark.slow
def test_a_teacher_that_was_adapted_with_labels_counts(good_run, washed, fill_in):
    label(good_run.run, washed)
    teacher = adapt(good_run.run, target=washed, labels=fill_in(), settings={"steps": 0}).run
    assert adapt(
        good_run.run, target=washed, teacher=teacher, settings=SHORT
    ).before.teacher_agreement
    assert adapt(teacher).kept == "parent"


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


@pytest.mark.slow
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
    monkeypatch.setattr("modekit.train.adaptation.evidence.harm", lambda *_: None)
    result = adapt(quick(method="cnsn", target="fog").run, target=shapes / "fog", settings=SHORT)
    assert len(load_run(result.run).method.classifier.inserted) == 4
    assert Predictor(export(result.run).path).card.adapted_to == ("fog",)


@pytest.mark.slow
def test_without_the_sources(good_run, shapes, proven):
    manifest = Path(shutil.copytree(good_run.run, "parent"), "run.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"data": "gone"}))
    with pytest.raises(InputError, match="--data. Without them, .* --teacher or from --labels"):
        adapt("parent", target=shapes / "fog")
    result = adapt("parent", target=shapes / "fog", teacher=proven, settings=SHORT, out="run")
    assert result.before.source_accuracy is result.validation_accuracy is None
    assert "on the sources was not checked" in result.notes[-1]
    assert adapt(out="run", resume=True).notes == result.notes
    assert adapt("parent", data=shapes, settings=SHORT).before.source_accuracy


@pytest.mark.slow
def test_bad_input_leaves_nothing_behind(good_run, quick, put, onnx_file):
    other = quick(put(*(f"a/{name}/{n}.png" for name in "xy" for n in range(3))), out="other").run
    Path("empty").mkdir()
    Path("labels.csv").write_text("path,label\nfog/disc/0000.png,star\n")
    for changes, fault in [
        ({"teacher": other}, "lacks the classes cross"),
        ({"target": "empty"}, "no images"),
        ({"target": "data"}, "has 6 different images"),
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
