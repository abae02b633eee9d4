"""`export --recall` and `--cost`: the threshold's promise, and one rule for every caller."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import norm
from starlette.testclient import TestClient

import modekit
from modekit.core import Card, InputError, evaluate, formats
from modekit.core.card import OperatingPoint, Packed
from modekit.core.evaluation import operating_point as points
from modekit.core.run import Run
from modekit.core.site_predictions import SitePredictions
from modekit.export import export
from modekit.infer import Predictor, predict
from modekit.infer.server import create_app


@pytest.mark.parametrize(("recall", "images"), [(0.9, 36), (0.9, 54), (0.8, 200), (0.95, 400)])
def test_a_stated_recall_holds_in_simulation(recall, images):
    """The class's log-odds are normal, so the true recall at a threshold is known."""
    random, true = np.random.default_rng(0), []
    for _ in range(1000):
        own, others = (expit(random.normal(mean, 1, images)).astype("f4") for mean in (1, -1))
        threshold = points.threshold_for_recall(recall, own, others)
        true.append(norm.sf(np.log(threshold / (1 - threshold)), 1))
    assert 0.96 <= np.mean(np.array(true) >= recall) < 0.998


def test_a_gap_between_the_classes_is_split_and_ties_are_flagged():
    own = np.linspace(0.99, 0.999, 100, dtype="f4")
    assert 0.4 < points.threshold_for_recall(0.5, own, 1 - own) < 0.7
    assert points.threshold_for_recall(0.9, np.ones(40, "f4"), np.ones(40, "f4")) == 1
    assert points.threshold_for_recall(0.9, np.zeros(40, "f4"), np.ones(40, "f4")) == 0


@pytest.mark.parametrize("cost", [0.2, 1, 20])
def test_the_least_cost_is_found_where_the_probabilities_are_not_calibrated(cost):
    random, grid = np.random.default_rng(0), np.linspace(-20, 10, 3001)
    own, others = (expit(random.normal(m, 2, n)) for m, n in ((-3, 1000), (-7, 4000)))
    threshold = points.threshold_for_cost(cost, own, others)

    def expected(log_odds):
        return cost * 0.2 * norm.cdf(log_odds, -3, 2) + 0.8 * norm.sf(log_odds, -7, 2)

    least = expected(grid).min()
    assert expected(np.log(threshold / (1 - threshold))) < 1.03 * least < expected(-np.log(cost))


def test_the_rule_gives_its_class_or_the_likeliest_other():
    card = Card(classes=tuple("abc"), size=(8, 8), fit="squash", method="", backbone="")
    rows = np.float32([[0.7, 0.25, 0.05], [0.1, 0.2, 0.7], [0.1, 0.6, 0.3]])
    for threshold, answers in ((0.25, [1, 2, 1]), (0.7, [0, 2, 2])):
        ruled = card.with_rules(operating_point=OperatingPoint(label="b", threshold=threshold))
        assert ruled.decide(rows).tolist() == answers
    assert card.decide(rows).tolist() == [0, 2, 1]


@pytest.fixture(scope="module")
def ruled(good_run, shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("point")
    asked = {"recall": {"Disc": 0.9}, "labelled": shapes / "fog", "triton": folder / "models"}
    return export(good_run.run, out=folder / "model.onnx", **asked)


@pytest.mark.slow
def test_every_caller_gives_the_same_answers(ruled, onnx_file, shapes):
    site, point = shapes / "fog", ruled.operating_point
    assert (point.rule.label, point.rule.site, point.recall) == ("disc", "fog", 1)
    plain, found = (modekit.load(file).predict(site) for file in (onnx_file, ruled.path))
    labels = [each.label for each in found]
    assert labels != [each.label for each in plain]
    np.testing.assert_array_equal(*([e.probabilities for e in own] for own in (plain, found)))
    disc = found.classes.index("disc")
    assert [label == "disc" for label in labels] == [
        each.probabilities[disc] >= point.rule.threshold for each in found
    ]
    rows = predict(ruled.path, site, top_k=4, probabilities=True).predictions
    for row, label in zip(rows, labels, strict=True):
        assert row["label"] == row["top"][0]["label"] == label
        assert row["confidence"] == row["probabilities"][label]
        assert {each["label"] for each in row["top"]} == set(found.classes)

    scored = evaluate(ruled.path, site)
    assert scored.operating_point == point
    wrong = {each.path: each.label for each in found if Path(each.path).parent.name != each.label}
    assert {each.path: each.predicted for each in scored.mistakes} == wrong

    with TestClient(create_app(Predictor(ruled.path))) as client:
        files = [("file", Path(each.path).read_bytes()) for each in found]
        served = client.post("/predict", files=files).json()["predictions"]
        assert [row["label"] for row in served] == labels
        moved = next(a for a, b in zip(found, plain, strict=True) if a.label != b.label)
        pixels = modekit.core.load_image(moved.path, Predictor(ruled.path).card.frame)
        image = {"name": "image", "datatype": "UINT8", "shape": [1, *pixels.shape]}
        outputs = [
            {"name": "label"},
            {"name": "probabilities", "parameters": {"classification": 1}},
        ]
        asked = {"inputs": [image | {"data": pixels.ravel().tolist()}], "outputs": outputs}
        label, ranked = client.post("/v2/models/model/infer", json=asked).json()["outputs"]
        assert label["data"] == [moved.label] == [ranked["data"][0].split(":")[2]]
    assert f'"{point.rule.threshold}"' in (ruled.triton / "config.pbtxt").read_text()


def test_an_older_reader_refuses_it_and_rows_do_not_mix(ruled, onnx_file, shapes, monkeypatch):
    assert Predictor(ruled.path).card.format == formats.CARD_FORMAT
    predict(onnx_file, shapes / "fog/disc", out="p.csv")
    with pytest.raises(InputError, match="another model"):
        predict(ruled.path, shapes / "fog", out="p.csv", resume=True)
    monkeypatch.setattr("modekit.core.card.CARD_FORMAT", 2)
    assert "operating_point" not in Predictor(onnx_file).card.model_dump_json()
    with pytest.raises(InputError, match="Install a newer modekit"):
        Predictor(ruled.path)


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ("--recall disk=0.9", "Did you mean 'disc'"),
        ("--recall disc=1", "can assure a recall of 1"),
        ("--recall disc=95", "a fraction"),
        ("--recall disc=nan", "a fraction"),
        ("--recall 0.9", "is not CLASS=NUMBER"),
        ("--cost disc=0", "that a miss is worth"),
        ("--cost disc=inf", "that a miss is worth"),
        ("--cost disc=2 --cost cross=3", "one class"),
        ("--cost disc=2 --recall disc=0.5", "Give one of them"),
        ("--recall disc=0.95", "takes 72 images of disc, and the 144 validation images have 36"),
    ],
)
def test_a_bad_request_leaves_the_old_file(asked, cause, good_run, cli):
    Path("m.onnx").touch()
    refused = cli("export", good_run.run, "--out", "m.onnx", *asked.split())
    assert refused.status == 2 and cause in refused.err
    assert not Path("m.onnx").stat().st_size


def test_without_a_sites_labels_it_holds_at_the_sources_only(good_run, cli, traced_once):
    done = cli("export", good_run.run, "--out", "m.onnx", "--cost", "disc=20")
    assert "at the sources only" in done.out and "False alarms: " in done.out
    assert Predictor("m.onnx").card.operating_point.cost == 20


@pytest.fixture
def with_site(good_run):
    """A run that knows a site, at which the discs and the others get these probabilities."""

    def make(own, others, **more):
        run = Run(Path(shutil.copytree(good_run.run, "run", dirs_exist_ok=True)))
        disc, scores = run.card().classes.index("disc"), np.concatenate([own, others])
        probabilities = np.where(np.arange(4) == disc, scores[:, None], (1 - scores[:, None]) / 3)
        labels = [disc] * len(own) + [(disc + 1) % 4] * len(others)
        rows = {"ids": ["0"] * len(labels), "labels": labels}
        SitePredictions(
            site="ward", probabilities=Packed.of(probabilities, "<f4"), **rows, **more
        ).store(run)
        return run.path

    return make


@pytest.mark.slow
def test_an_adapted_runs_predictions_choose_it(with_site, cli, traced_once):
    asked = ["--recall", "disc=0.9", "--out", "m.onnx"]
    run = with_site(np.linspace(0.1, 0.9, 40), np.repeat([0.01, 0.5], [15, 5]))
    point = cli("export", run, *asked, "--json").json["operating_point"]
    assert 0.01 < point["rule"]["threshold"] < 0.1 and point["rule"]["site"] == "ward"
    assert (point["false_alarms"], point["useless"]) == (0.25, False)
    assert "int8" in cli("export", run, *asked, "--precision", "int8").err

    done = cli("export", with_site(np.linspace(0.1, 0.9, 40), np.full(20, 0.5)), *asked)
    assert "useless" in done.out and "useless" in done.err and "To serve it" not in done.out
    refused = cli("export", with_site(np.full(18, 0.9), np.full(32, 0.1)), *asked)
    assert "takes 36 images of disc" in refused.err and "about 100 in all" in refused.err
    done = cli("export", with_site(np.full(40, 0.9), np.full(20, 0.1), random=False), *asked)
    assert done.status == 0 and "only if you drew them at random" in done.err


def test_copies_and_seen_images_are_no_evidence(good_run, shapes, traced_once):
    site = shutil.copytree(shapes / "fog", Path("site"))
    for path in sorted((site / "disc").iterdir())[20:]:
        shutil.copy(site / "disc/0000.png", path)
    shutil.copytree(shapes / "paint/disc", site / "disc/more")
    with pytest.raises(InputError, match="of site have 20"):
        export(good_run.run, out="m.onnx", recall={"disc": 0.9}, labelled=site)
    assert not Path("m.onnx").exists()


@pytest.mark.slow
def test_the_curves_in_a_browser(ruled, shapes, browser):
    result = evaluate(ruled.path, shapes / "fog", report="r.html")
    Path("frame.html").write_text(
        """<iframe src="r.html" width="400" onload="
        const page = this.contentDocument, drawn = [...page.querySelectorAll('#curves img')];
        document.body.textContent = JSON.stringify([drawn.filter(i => i.naturalWidth).length,
          page.documentElement.scrollWidth <= 400, page.querySelector('#chosen').innerText.trim()])
        "></iframe>"""
    )
    curves, fits, caption = json.loads(browser("frame.html").split("<body>")[1].split("</body>")[0])
    assert (curves, fits) == (4, True)
    assert f"disc: recall 100.0% at {result.operating_point.false_alarms:.1%} false" in caption
