"""What `diagnose` tells an engineer: the changes, a referee's and the labels' word, the advice."""

import os
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter

from modekit.core import Card, InputError, evaluate, label
from modekit.core.loading import decode, digest
from modekit.core.predictions import Predictions
from modekit.core.profile import validation_record, with_validation
from modekit.core.run import Run
from modekit.core.scores import clopper_pearson
from modekit.core.signature import signatures
from modekit.infer import Predictor
from modekit.theory import diagnose
from modekit.theory.diagnosis.changes import look_changes, visible_changes
from modekit.theory.diagnosis.labels import narrowed
from modekit.train import load_run
from modekit.train.runs.folder import teacher_record
from modekit.train.styles.families.registry import DEFAULT_FAMILIES


@pytest.fixture(scope="module")
def model(onnx_file):
    return Predictor(onnx_file, device="cpu")


@dataclass
class Knowing:
    """A model that knows each image's answer by heart."""

    card: Card
    answers: dict

    def probabilities(self, images):
        return np.array([self.answers[digest(image)] for image in images], np.float32)


@pytest.fixture(scope="module")
def knowing(model, shapes):
    """Sure of itself, and right for a share of the sources' images and of fog's."""
    paths = sorted(map(str, (shapes / "fog").rglob("*.png")))
    digests = list(map(digest, decode(paths, model.card.frame).images))

    def make(on_sources, on_fog, **card):
        def answers(labels, accuracy):
            wrong = np.random.default_rng(0).permutation(len(labels)) >= accuracy * len(labels)
            return 0.005 + 0.98 * np.eye(4, dtype=np.float32)[(labels + wrong) % 4]

        labels, domains = np.arange(600) % 4, np.arange(600) % 3
        validation = Predictions.of(answers(labels, on_sources), labels, domains)
        own = with_validation(model.card, validation).model_copy(
            update={"held_out_accuracy": on_sources} | card
        )
        return Knowing(own, dict(zip(digests, answers(np.arange(160) // 40, on_fog), strict=True)))

    return make


def noisy(image):
    pixels = np.random.default_rng(image.getpixel((0, 0))).normal(np.asarray(image), 30)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda image: image, []),
        (lambda image: image.point(lambda value: value // 3), ["much darker"]),
        (lambda image: image.filter(ImageFilter.GaussianBlur(1.5)), ["much blurrier"]),
        (noisy, ["noisier"]),
        (lambda image: image.convert("L").convert("RGB"), ["much less colourful"]),
        (lambda image: image.point([*range(256), *range(256), *np.arange(256) // 2]), ["yellower"]),
    ],
)
def test_each_change_is_named_alone(change, words, shapes):
    images = [Image.open(path) for path in sorted((shapes / "paint").rglob("*.png"))]
    site, source = np.stack([change(image) for image in images[::2]]), np.stack(images[1::2])
    found = visible_changes(signatures(site), signatures(source))
    assert [word.replace("much noisier", "noisier") for word in found] == words


def test_another_resolution_and_mix_of_classes(model, shapes):
    Path("site").mkdir()
    for number, path in enumerate((shapes / "chalk").glob("[cd]*/*.png")):
        Image.open(path).resize((200, 150)).save(f"site/{number}.png")
    found = diagnose(model, "site")
    resolution, mix = found.changes[-2:]
    assert "higher: about 200x150 pixels, against 64x64" in resolution and "not 25%" in mix
    assert found.verdict != "far" and diagnose(model, shapes / "chalk").changes == []


def test_a_robust_model_on_a_strange_site_is_not_far(knowing, shapes):
    assert diagnose(knowing(0.98, 0.98), shapes / "fog").verdict == "shifted"


def test_restyled_images_tell_a_timid_model_from_a_wrong_one(model, shapes):
    assert model.card.restyled.keys() == set(DEFAULT_FAMILIES)
    labels, estimates = np.arange(128) % 4, []
    timid = np.eye(4, dtype="f4")[labels] * 0.3 + 0.175
    for truth in (labels, np.where(np.arange(128) < 60, labels, 3 - labels)):
        answers = validation_record(Predictions.of(timid, truth), 128)
        restyled = {"blur": model.card.restyled["blur"].model_copy(update={"answers": answers})}
        changed = Predictor(model.path, device="cpu")
        changed.card = model.card.model_copy(update={"restyled": restyled})
        estimates.append(diagnose(changed, shapes / "fog").estimated_accuracy)
    assert estimates[0] > estimates[1]


def test_a_better_referee_finds_confident_mistakes(knowing, shapes):
    alone = diagnose(knowing(0.9, 0.6), shapes / "fog")
    found = diagnose(knowing(0.9, 0.6), shapes / "fog", referee=knowing(1, 1))
    low, high = found.accuracy_range
    assert found.estimated_accuracy == pytest.approx(0.6, abs=0.02) and low < 0.6 < high < 0.72
    assert (alone.verdict, found.verdict, found.referee.weight) == ("shifted", "far", 1)


def test_a_referee_that_is_no_better_does_not_count(knowing, shapes):
    alone = diagnose(knowing(0.9, 0.6), shapes / "fog")
    found = diagnose(knowing(0.9, 0.6), shapes / "fog", referee=knowing(0.9, 0.1))
    assert found.referee.weight == 0 and "is not trusted" in found.notes[-1]
    assert found.estimated_accuracy <= alone.estimated_accuracy


@pytest.mark.parametrize(("held_out", "words"), [(0.6, "had only 60%"), (None, "never scored")])
def test_validation_alone_earns_a_referee_no_trust(held_out, words, knowing, shapes):
    referee = knowing(1, 0.6, held_out_accuracy=held_out)
    found = diagnose(knowing(0.9, 0.6), shapes / "fog", referee=referee)
    assert found.referee.weight == 0 and words in found.notes[-1]
    assert found.in_doubt and np.ptp(found.accuracy_range) > 0.1


def test_a_model_that_is_sure_of_one_class_is_in_doubt(knowing, shapes):
    failing = knowing(1, 1)
    lean = np.array([1e6, 1, 1, 1])
    failing.answers = {key: p * lean / (p @ lean) for key, p in failing.answers.items()}
    found = diagnose(failing, shapes / "fog")
    low, high = found.accuracy_range
    assert found.check.accuracy == 0.25 == pytest.approx(found.estimated_accuracy, abs=0.05)
    assert found.verdict == "shifted" and low < 0.25 and high > 0.95
    assert "Only labels can tell. The range covers both." in found.notes[0]
    assert "modekit label" in found.advice[0] and "deploy" not in " ".join(found.advice)


def test_the_range_covers_an_unsure_model_at_a_site_of_one_class(knowing, shapes):
    unsure = knowing(1, 1)
    unsure.answers = {key: 0.2 + 0.2 * p for key, p in unsure.answers.items()}
    shutil.copytree(folder := next((shapes / "fog").iterdir()), f"site/{folder.name}")
    found = diagnose(unsure, "site")
    assert found.check.accuracy == 1 == found.accuracy_range[1] and found.in_doubt


def test_a_change_in_the_features_alone_is_seen(quick, shapes):
    """Upside down, an image has nearly the same spectrum."""
    Path("site").mkdir()
    for number, path in enumerate(sorted((shapes / "chalk").rglob("*.png"))):
        ramp = np.linspace(0.1, 1, 64)[:, None, None]
        place = Path("data/only", path.parent.name, path.name)
        place.parent.mkdir(parents=True, exist_ok=True)
        pixels = (np.asarray(Image.open(path)) * ramp).astype(np.uint8)
        Image.fromarray(pixels).save(place)
        Image.fromarray(pixels[::-1, ::-1]).save(f"site/{number}.png")
    run = quick("data", method="erm", steps=30).run
    own, found = diagnose(run, "data/only"), diagnose(run, "site")
    assert own.feature_shift == 0 and found.feature_shift > 0.1 and found.look_shift < 0.2
    assert found.verdict != "near" and "In the model's features" in found.reason
    assert "one source, so nothing is known" in " ".join(found.notes)


def test_images_of_two_kinds_are_described_apart(shapes):
    images = np.stack([Image.open(path) for path in sorted((shapes / "paint").rglob("*.png"))])
    site, source = images[::2].copy(), signatures(images[1::2])
    assert look_changes(signatures(site), source, "paint") == []
    site[::4] //= 20
    assert look_changes(signatures(site), source, "paint") == [
        "The images are of two kinds: 75% look like those of paint; 25% are much darker than those "
        "of paint."
    ]


def test_a_referee_with_other_classes_is_refused(model, knowing, shapes):
    with pytest.raises(InputError, match=r"other classes \(a, b, c, d\)"):
        diagnose(model, shapes / "fog", referee=knowing(1, 1, classes=tuple("abcd")))


def test_a_teacher_is_no_independent_judge(quick, good_run, model, shapes):
    taught = Run(quick().run)
    teachers = (teacher_record(good_run.run, model.card),)
    taught.write(Run.CARD, taught.card().model_copy(update={"teachers": teachers}))
    found = diagnose(load_run(quick(init=taught.path).run), shapes / "fog", referee=model)
    assert not found.referee.independent and "not independent" in " ".join(found.notes)


def test_labels_give_an_interval_that_a_referee_narrows(knowing, shapes, fill_in):
    weak, fog = knowing(0.9, 0.6), shapes / "fog"
    label(weak, fog)
    plain = diagnose(weak, fog, labels=fill_in())
    assert plain.accuracy_range == clopper_pearson(round(50 * plain.estimated_accuracy), 50)
    assert (plain.labels.images, plain.labels.coverage) == (50, 0.95)
    found = diagnose(weak, fog, labels="labels.csv", referee=knowing(1, 1))
    assert found.estimated_accuracy == pytest.approx(0.6)
    assert np.ptp(found.accuracy_range) < np.ptp(plain.accuracy_range)


@pytest.mark.slow
def test_labels_outrank_the_heuristic_and_give_each_class(knowing, cli, onnx_file, shapes, fill_in):
    label(onnx_file, shapes / "fog", seed=4)
    asked = ["diagnose", onnx_file, "--target", shapes / "fog", "--labels", fill_in()]
    found = cli(*asked, "--json").json
    scores = found["per_class"].values()
    assert found["estimated_from"] == "labels" and sum(each["images"] for each in scores) == 50
    hits = sum(each["images"] * each["recall"] for each in scores)
    assert hits / 50 == pytest.approx(found["estimated_accuracy"])
    assert "most often taken for" in cli(*asked).out
    for accuracy, deploys in ((1, True), (0.6, False)):
        advice = diagnose(knowing(1, accuracy), shapes / "fog", labels="labels.csv").advice
        assert advice[-1].startswith("To deploy it") == deploys


def test_labels_do_not_vouch_for_later_images_of_another_kind(model, shapes, fill_in):
    label(model, shutil.copytree(shapes / "chalk", "site"))
    first = diagnose(model, "site", labels=fill_in())
    shutil.copytree(shapes / "fog", "site/later")
    found = diagnose(model, "site", labels="labels.csv")
    assert found.labels == first.labels and (first.in_doubt, found.in_doubt) == (False, True)
    assert "has changed since it was labelled" in found.reason


def test_a_half_filled_file(knowing, shapes, fill_in):
    perfect, fog = knowing(1, 1), shapes / "fog"
    label(perfect, fog)
    found = diagnose(perfect, fog, labels=fill_in(rows=[*range(10), *range(15, 25)]))
    assert (found.labels.images, found.labels.skipped) == (20, 5)
    assert found.accuracy_range == (clopper_pearson(20, 25)[0], 1)


@pytest.mark.slow
def test_chosen_or_learned_labels_give_no_guarantee(good_run, shapes, fill_in):
    model, fog = load_run(good_run.run), shapes / "fog"
    Path("own.csv").write_text(
        "path,label\n" + "".join(f"disc/{n:04}.png,disc\n" for n in range(20))
    )
    found = diagnose(model, fog, labels="own.csv")
    assert found.labels.coverage is None and "not a random sample" in found.notes[-1]
    assert found.accuracy_range == diagnose(model, fog).accuracy_range
    label(model, shapes / "chalk", out="chalk.csv")
    found = diagnose(model, shapes / "chalk", labels=fill_in("chalk.csv"))
    assert found.labels is None and "on 160 of the 160" in found.notes[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agreeing", "right_if_so", "right_if_not"), [(0.7, 0.95, 0.05), (0.5, 0.3, 0.8)]
)
def test_the_narrowed_interval_keeps_its_coverage(agreeing, right_if_so, right_if_not):
    random, covered = np.random.default_rng(0), []
    for _ in range(100):
        agrees = random.random(500) < agreeing
        right = random.random(50) < np.where(agrees[:50], right_if_so, right_if_not)
        low, high = narrowed(right, agrees[:50], agrees).interval
        covered.append(low <= agreeing * right_if_so + (1 - agreeing) * right_if_not <= high)
    assert np.mean(covered) >= 0.95


@pytest.mark.slow
@pytest.mark.parametrize("command", ["diagnose", "bound"])
@pytest.mark.parametrize("fault", ["png", "dcm", "folder"])
def test_a_site_that_was_hardly_read_never_passes(
    command, fault, cli, onnx_file, shapes, monkeypatch
):
    shutil.copytree(shapes / "chalk", "site")
    asked = [command, onnx_file, "--target", "site", "--fail-on", "far", "--json"]
    assert cli(*asked).status == 0
    if fault == "folder":
        scandir = os.scandir
        monkeypatch.setattr(os, "scandir", lambda p: scandir(str(p).replace("site/disc", "none")))
    for number in range(300 * (fault != "folder")):
        Path(f"site/{number}.{fault}").touch()
    done = cli(*asked)
    assert (done.status, done.json["verdict"], done.json["complete"]) == (3, "shifted", False)


def test_an_empty_site(cli, onnx_file):
    Path("site").mkdir()
    for command in ("diagnose", "label"):
        done = cli(command, onnx_file, "--target", "site")
        assert done.status == 2 and "no images" in done.err.lower()


@pytest.mark.slow
def test_the_advice_can_be_copied(cli, good_run, shapes, fill_in):
    shutil.copytree(shapes / "fog", "a site; $new")
    found = cli("diagnose", good_run.run, "--target", "a site; $new", "--json").json
    labels, adapt = (shlex.split(line.partition(": ")[2])[1:] for line in found["advice"])
    assert cli(*labels).status == 0 and fill_in() in adapt
    assert cli(*adapt, "--steps", 0).status == 0
    shown = cli("diagnose", good_run.run).out
    assert len(shown.splitlines()) < 24 and "floor" not in shown and "lower in contrast" in shown


def test_a_score_on_a_handful_of_images_is_doubted(quick, model, few_shapes, caplog, monkeypatch):
    monkeypatch.setattr("modekit.core.console.log.propagate", True)
    result = quick(target="fog")
    assert result.target_interval == clopper_pearson(round(20 * result.target_accuracy), 20)
    evaluate(model, few_shapes / "fog")
    assert "validation accuracy rests on only 12" in caplog.text
    assert "The accuracy rests on only 20" in caplog.text
