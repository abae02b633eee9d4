"""`evaluate --report`: the page, its heat maps, and the labels that it doubts."""

import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from modekit.core import Card, evaluate
from modekit.core.evaluation import labels, page
from modekit.core.evaluation.heat_maps import heat_map
from modekit.core.evaluation.results import Mistake, SuspectLabel
from modekit.core.model import Outputs, TrainingSample, unit_rows
from modekit.core.predictions import Predictions
from modekit.core.scores import ClassScore
from modekit.infer import Predictor
from modekit.train import load_run

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def site(shapes, tmp_path):
    """A source's images, of which a disc and a cross lie among the squares."""
    root = shutil.copytree(shapes / "paint", tmp_path / "site")
    (root / "disc/0000.png").rename(root / "square/disc.png")
    (root / "cross/0000.png").rename(root / "square/cross.png")
    return root


def test_a_runs_report_shows_the_wrong_labels_and_their_twins(good_run, site, cli):
    asked = ["evaluate", good_run.run, site, "--report", "r.html", "--include-seen"]
    result = cli(*asked, "--json").json
    doubted = {Path(each["path"]).stem: each["suggested"] for each in result["suspect_labels"][:2]}
    assert doubted == {"disc": "disc", "cross": "cross"}
    low, high = result["accuracy_interval"]
    text = Path("r.html").read_text("utf-8")
    assert low < result["accuracy"] < high and f"{low:.1%} to {high:.1%}" in text
    [shown] = [
        part for part in text.split("<article>")[1:] if "square/disc.png</span>" in part[:999]
    ]
    assert re.findall(r"<figcaption><b>(\w+)</b>", shown) == ["disc"] * 3


def test_a_files_report_has_heat_maps_and_says_what_it_lacks(onnx_file, site):
    result = evaluate(Predictor(onnx_file), site, report="r.html")
    text = Path("r.html").read_text("utf-8")
    assert text.count('alt="Its heat map"') == len(result.mistakes) >= 2
    assert result.suspect_labels is None and "The report of a run also has" in text
    cells = re.findall(r'<td style="--share[^>]*>(\d*)<', text)
    matrix = np.array([int(cell or 0) for cell in cells]).reshape(4, 4)
    assert matrix.sum(axis=1).tolist() == [39, 39, 42, 40]
    assert matrix.trace() == 160 - len(result.mistakes)


def test_a_report_needs_its_own_name(onnx_file, site, cli):
    refused = cli("evaluate", onnx_file, site, "--report", site / "square/disc.png")
    assert refused.status == 2 and "must end in .html" in refused.err
    refused = cli("evaluate", onnx_file, site, "--report", "r.html", "--mistakes", "r.html")
    assert refused.status == 2 and "both name" in refused.err


@pytest.mark.slow
def test_the_report_in_a_browser(good_run, site, browser):
    """A page around the report says what the browser has made of it."""
    (site / "square/disc.png").rename(site / f"square/{MARKUP}.png")
    result = evaluate(load_run(good_run.run), site, report="r.html", include_seen=True)
    Path("frame.html").write_text(
        """<iframe src="r.html" width="400" onload="
        const page = this.contentDocument, images = [...page.images];
        document.body.textContent = [
          images.length, images.filter(i => i.naturalWidth && i.src.startsWith('data:')).length,
          page.documentElement.scrollWidth <= 400, page.getElementById('accuracy').innerText,
          page.body.innerText.split('onerror=').length - 1].join(' ')"></iframe>"""
    )
    seen = browser("frame.html")
    images = 5 * len(result.mistakes) + len(result.suspect_labels) + len(result.per_class)
    assert f"<body>{images} {images} true {result.accuracy:.1%} 2" in seen


def test_the_largest_report_stays_under_ten_megabytes(onnx_file, few_shapes, monkeypatch):
    """Every list is past its cap, every name is long and must be escaped, every image is noise."""
    count, random = 1000, np.random.default_rng(0)
    names = [f"{'&' * 300}{number}" for number in range(count)]
    Image.fromarray(255 * random.integers(0, 2, (192, 192, 3), np.uint8)).save("noise.bmp")
    card = Card(classes=names, size=(192, 192), fit="squash", method="erm", backbone="any")
    features = unit_rows(random.normal(size=(9, 4)))
    model = SimpleNamespace(
        card=card,
        outputs=lambda _: Outputs(None, features),
        training_sample=lambda _: TrainingSample(["noise.bmp"] * 9, np.arange(9), features),
    )
    monkeypatch.setattr(page, "heat_map", lambda *_: random.random((192, 192)))
    result = replace(
        evaluate(Predictor(onnx_file), few_shapes / "paint"),
        per_class=dict.fromkeys(names, ClassScore(1, 0, 0)),
        per_domain=dict.fromkeys(names, 0),
        per_domain_interval=dict.fromkeys(names, (0, 1)),
        mistakes=[Mistake("noise.bmp", name, name, 1) for name in names],
        suspect_labels=[SuspectLabel("noise.bmp", name, name, 0) for name in names],
    )
    found = Predictions.of(np.eye(count), np.roll(np.arange(count), 1))
    page.write_report(Path("r.html"), result, found, model, Path("data"))
    assert 2e6 < Path("r.html").stat().st_size < 5e6


@pytest.mark.parametrize(("top", "left"), [(0, 0), (3, 50), (20, 27), (40, 56)])
def test_the_heat_map_peaks_on_what_decides(top, left):
    def probabilities(images):
        red = images[..., 0].sum(axis=(1, 2)) / (255 * 64)
        return np.stack([np.ones_like(red), np.exp(-40 * red)], axis=1).astype(np.float32)

    image = np.zeros((48, 64, 3), np.uint8)
    image[10:18, 10:18, 1] = image[top : top + 8, left : left + 8, 0] = 255
    heat = heat_map(SimpleNamespace(probabilities=probabilities), image, 0)
    assert heat.shape == (48, 64) and heat.min() == 0 and heat.max() == 1
    y, x = np.unravel_index(heat.argmax(), heat.shape)
    assert top <= y < top + 8 and left <= x < left + 8


def test_the_regression_leaves_each_image_out():
    random = np.random.default_rng(0)
    features, given = random.normal(size=(30, 8)), random.integers(0, 3, 30)
    inputs = unit_rows(unit_rows(features) - unit_rows(features).mean(axis=0))
    others, targets = inputs[1:], np.eye(3)[given[1:]]
    head = np.linalg.solve(others.T @ others + np.eye(8), others.T @ targets)
    found = labels._left_out_ridge(features, given, 3)
    np.testing.assert_allclose(found[0], inputs[0] @ head, atol=1e-5)


@pytest.mark.parametrize("useful", ["features", "probabilities"])
def test_swapped_labels_are_found_by_whichever_judge_is_right(useful):
    random = np.random.default_rng(0)
    truth = random.integers(0, 4, 400)
    given = np.where(np.arange(400) < 20, (truth + 1) % 4, truth)
    scores = {name: random.normal(size=(400, 4)) for name in ("features", "probabilities")}
    scores[useful] += 4 * np.eye(4)[truth]
    odds = np.exp(2 * scores["probabilities"])
    found = Predictions.of(odds / odds.sum(axis=1, keepdims=True), given)
    found = replace(found, features=scores["features"])
    suspects = labels.suspect_labels(found, SimpleNamespace(path=int), "abcd")
    assert sum(suspect.path < 20 for suspect in suspects[:25]) >= 19 and len(suspects) < 40


def test_a_single_image_gets_a_report(good_run, shapes, tmp_path):
    (tmp_path / "one/disc").mkdir(parents=True)
    shutil.copy(shapes / "paint/disc/0000.png", tmp_path / "one/disc")
    result = evaluate(load_run(good_run.run), tmp_path / "one", report="r.html", include_seen=True)
    assert result.suspect_labels == [] and "There are none" in Path("r.html").read_text("utf-8")
