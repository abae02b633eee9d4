import math
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from modekit.core import InputError
from modekit.core.data.shapes import SHAPES, draw_shape
from modekit.core.predictions import Predictions
from modekit.core.signature import signatures
from modekit.infer import Predictor
from modekit.theory import diagnose, write_report
from modekit.theory.bound.terms import Restyled
from modekit.theory.diagnosis import observation
from modekit.theory.diagnosis.assess import assess
from modekit.theory.from_run import bound
from modekit.train import load_run


@pytest.fixture(scope="module")
def model(onnx_file):
    return Predictor(onnx_file, device="cpu")


@pytest.fixture(scope="module")
def of_erm(good_run):
    return bound(good_run.run, network_samples=32)


@pytest.fixture(scope="module")
def of_mode(mode_run):
    return bound(mode_run.run, target="fog", network_samples=48)


def flattened(folder, out, count=None):
    Path(out).mkdir()
    paths = sorted(folder.rglob("*.png"), key=lambda path: path.name)[:count]
    for number, path in enumerate(reversed(paths)):
        shutil.copy(path, f"{out}/{number}.png")
    return out


def test_sources_are_near_and_the_unseen_style_is_not(model, shapes):
    for name in model.card.sources:
        found = diagnose(model, shapes / name)
        assert (found.verdict, found.nearest) == ("near", name)
    assert diagnose(model, shapes / "fog").verdict != "near"


@pytest.mark.parametrize("shades", [[0] * 50, [255] * 50, range(100, 150)])
def test_blank_frames_are_far(shades, model):
    for number, shade in enumerate(shades):
        Image.new("L", (40, 30), shade).save(f"{number}.png")
    assert diagnose(model, ".").verdict == "far"


def test_the_run_the_file_and_no_labels_agree(model, shapes, of_erm, monkeypatch):
    from_file = diagnose(model, shapes / "fog")
    assert from_file.signatures == of_erm.signatures and from_file.in_doubt and of_erm.in_doubt
    assert (from_file.estimated_from, of_erm.estimated_from) == ("predictions", "features")
    assert of_erm.accuracy_range[0] < of_erm.check.accuracy <= of_erm.accuracy_range[1]
    monkeypatch.setattr(observation, "SAMPLE", 60)
    labelled, bare = (
        diagnose(model, f) for f in (shapes / "fog", flattened(shapes / "fog", "bare"))
    )
    assert (bare.estimated_accuracy, bare.sources) == (
        labelled.estimated_accuracy,
        labelled.sources,
    )
    assert (bare.check, bare.sampled, bare.images, labelled.check.images) == (None, 60, 160, 60)


def test_labels_on_some_images_give_a_check(model, shapes):
    shutil.copytree(shapes / "chalk/disc", flattened(shapes / "fog", "site") + "/Disc")
    check = diagnose(model, "site").check
    hits = sum(found.label == "disc" for found in model.predict(list(Path("site/Disc").iterdir())))
    assert (check.images, check.accuracy) == (40, hits / 40)


def test_a_small_batch_gets_what_can_be_said_of_it(model, good_run, shapes):
    found = {n: diagnose(model, flattened(shapes / "paint", f"{n}", n)) for n in (1, 9, 24, 160)}
    assert [each.verdict for each in found.values()] == ["shifted", "shifted", "near", "near"]
    assert "too few for a verdict" in found[1].reason and "only 24 images" in found[24].notes[0]
    widths = [np.ptp(each.accuracy_range) for each in found.values()]
    assert widths[0] > widths[2] > widths[3]
    assert diagnose(good_run.run, flattened(shapes / "fog", "fog", 12)).verdict != "near"
    with pytest.raises(InputError, match="has 24 images.*at least 50"):
        bound(good_run.run, target="24")
    with pytest.raises(InputError, match="baseline has 9 images.*at least 20"):
        diagnose(model, "24", baseline="9")


def test_bound_has_the_verdict_and_the_estimate_of_diagnose(good_run, shapes, of_erm):
    found = diagnose(good_run.run, shapes / "fog")
    for name in ("verdict", "reason", "estimated_accuracy", "accuracy_range", "feature_shift"):
        assert getattr(found, name) == getattr(of_erm, name)


@pytest.mark.slow
@pytest.mark.parametrize(("style", "count"), [("fog", 50), ("stripes", 50), ("fog", 150)])
def test_fresh_samples_of_a_baseline_rarely_alarm(style, count, model):
    random = np.random.default_rng(1)
    drawn = [draw_shape(shape, style, random).resize((32, 32), 2) for shape in SHAPES * 200]
    pixels = np.stack(drawn)
    styles, probabilities = signatures(pixels), model.probabilities(pixels)

    def seen(rows):
        answers = Predictions.of(probabilities[rows])
        return observation.Observation(
            "", count, [""] * count, styles[rows], answers, np.zeros(count, bool)
        )

    draws = (random.permutation(800)[: 2 * count].reshape(2, -1) for _ in range(60))
    verdicts = [assess(model.card, seen(a), seen(b), 0).verdict for a, b in draws]
    assert verdicts.count("near") > 0.95 * len(verdicts)


@pytest.mark.slow
def test_watching_a_site_without_torch(process, onnx_file, shapes):
    def status(target, *options):
        command = ["bound", onnx_file, "--target", shapes / target, "--baseline", shapes / "fog"]
        running = process(*command, *options, torch=False)
        assert "need the run" in running.communicate()[0]
        return running.returncode

    assert status("fog", "--fail-on", "shifted", "--report", "r.html") == 0
    assert status("chalk", "--fail-on", "shifted") == 3


def test_the_terms_add_up(of_mode):
    d, sources = of_mode, of_mode.sources.values()
    assert sum(source.weight for source in sources) == pytest.approx(1)
    mean_distance = sum(source.weight * source.distance for source in sources)
    assert d.terms.source == pytest.approx(0.7 * d.lipschitz * mean_distance)
    assert d.terms.exploration == pytest.approx(0.3 * d.lipschitz * d.explored.min_distance)
    assert d.risk == pytest.approx(
        0.7 * d.risks.clean + 0.3 * max(d.risks.searched, d.risks.at_minimum)
    )
    assert d.bound == pytest.approx(d.risk + d.terms.source + d.terms.exploration)
    assert d.vacuous == (d.bound > math.log(4))
    assert d.explored.min_distance <= min(source.distance for source in sources) + 1e-9
    assert d.risks.searched > d.risks.clean and d.bound > d.check.risk
    assert d.lipschitz == d.lipschitz_estimates.gradient > d.lipschitz_estimates.secant > 0


@pytest.mark.slow
def test_the_risk_in_the_targets_styles(good_run, of_erm):
    own = bound(good_run.run, target="chalk", network_samples=32).restyled_risk
    assert own.risk < of_erm.restyled_risk.risk < of_erm.restyled_risk.upper < of_erm.bound
    assert own.images == 32 and own.vacuous == (own.upper > math.log(4))


def test_its_limit_is_students():
    losses = [0.1, 0.5, 0.2, 1.4, 0.3]
    restyled = Restyled(np.zeros(5, int), None, losses={"target": losses})
    found = restyled.in_target_styles(np.ones(1), 0.95, 0.9)
    limit = stats.ttest_1samp(losses, 0, alternative="less").confidence_interval(0.95).high
    assert (found.risk, found.upper, found.vacuous) == (0.5, pytest.approx(limit), True)


def test_the_curves_pass_through_the_run(of_mode):
    assert of_mode.curves["beta"][3].bound == of_mode.curves["gamma"][-1].bound == of_mode.bound
    reach = [point.terms.exploration for point in of_mode.curves["gamma"]]
    assert reach == sorted(reach, reverse=True)


def test_a_run_without_exploration(of_erm):
    assert (of_erm.beta, of_erm.terms.exploration, of_erm.explored.distance) == (0, 0, None)
    assert of_erm.risk == of_erm.risks.clean < of_erm.risks.shuffled


@pytest.mark.slow
def test_mode_a_measures_in_its_own_styles(quick, shapes):
    settings = {"model.pretrained": False, "decoder_steps": 3, "gamma": 0.5}
    run = quick(method="mode-a", target="fog", settings=settings).run
    found = bound(load_run(run), target=shapes / "fog")
    assert (found.style, found.beta, found.gamma) == ("AdaINStyle", 0.4, 0.5)
    assert found.sources["paint"].size == 10 and found.explored.distance > 0


@pytest.mark.slow
def test_the_report_in_a_browser(of_mode, browser):
    name = "<script>document.title='ran'<\\script><img src=x>"
    outlier = replace(
        of_mode.outliers[0], label=name, path=shutil.copy(of_mode.outliers[0].path, f"{name}.png")
    )
    source = of_mode.sources["paint"]
    write_report(
        replace(of_mode, target=name, outliers=[outlier], sources={name: source}), "r.html"
    )
    page = browser("r.html")
    assert "<script" not in page and page.count("&lt;script&gt;") == 6
    assert page.index(f'id="verdict">{of_mode.verdict}<') < page.index("<h2>")
    pictures = re.findall(r'<img [^>]*src="([^"]*)"', page)
    assert len(pictures) == 6 + 12 and all(url.startswith("data:image/") for url in pictures)
    assert "href=" not in page and "<code>modekit adapt " in page
