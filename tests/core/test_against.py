"""`evaluate --against`: two models on the same images."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.stats import norm

from modekit.core import Card, InputError, evaluate
from modekit.core.evaluation import paired

MARKUP = "<img src=x onerror=alert(1)>"


def compare(right, other, units=None, margin=0.0):
    units = np.arange(len(right)) if units is None else units
    return paired.differences(right, other, units, [(np.ones(len(right), bool), margin)])[0]


def outcomes(both, only_first, only_second, neither):
    counts = [both, only_first, only_second, neither]
    return np.repeat([True, True, False, False], counts), np.repeat(
        [True, False, True, False], counts
    )


def test_without_a_margin_it_is_mcnemars_test():
    found = compare(*outcomes(50, 3, 14, 33))
    assert found.p_value == pytest.approx(2 * norm.sf(11 / 17**0.5))
    assert (found.verdict, compare(*outcomes(50, 14, 3, 33)).verdict) == ("worse", "better")
    assert compare(*outcomes(50, 3, 14, 33), margin=-found.interval[1]).p_value == pytest.approx(
        0.05
    )
    assert compare(*outcomes(0, 0, 9, 0)).interval[0] == -1
    assert compare(*outcomes(9, 0, 0, 0)).interval[1] > 0.2


@pytest.mark.parametrize(("images", "gain", "loss"), [(30, 0.05, 0.2), (200, 0.01, 0.05)])
def test_the_interval_covers_the_true_difference(images, gain, loss):
    draws = np.random.default_rng(0).multinomial(images, [1 - gain - loss, gain, loss, 0], 400)
    ends = np.array([compare(*outcomes(*draw)).interval for draw in draws])
    assert 0.93 < np.mean((ends[:, 0] <= gain - loss) & (gain - loss <= ends[:, 1])) < 0.99


def test_images_of_one_group_count_as_one():
    right, other = outcomes(60, 0, 40, 0)
    assert compare(right, other).verdict == "worse"
    assert compare(right, other, np.arange(100) // 20).verdict == "unclear"


@dataclass
class Reader:
    """A model that reads its answer from one colour of an image."""

    colour: int
    classes: tuple[str, ...] = ("cat", "dog", "fox")

    @property
    def card(self):
        return Card(classes=self.classes, size=(4, 4), fit="squash", method="", backbone="")

    def probabilities(self, images):
        names = np.array(["cat", "dog", "fox"])[images[:, 0, 0, self.colour]]
        return np.float32(0.1 + 0.7 * (names[:, None] == np.array(self.classes)))


@pytest.fixture
def site():
    """In red, a model errs on 20 of 40 foxes. In green, on 10 cats and 10 dogs."""
    for label, name in enumerate(["cat", "dog", "fox"]):
        for number in range(40):
            red = 0 if name == "fox" and number < 20 else label
            green = 2 if name != "fox" and number < 10 else label
            pixels = np.full((4, 4, 3), (red, green, number), np.uint8)
            pixels[3] = 255
            path = Path("site", ("east", "west")[number % 2], name, f"{MARKUP}{number}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)
    return Path("site")


def test_a_loss_on_one_class_is_found_at_equal_accuracy(site):
    found = evaluate(Reader(0), site, against=Reader(1, ("fox", "dog", "cat"))).against
    assert found.overall.accuracy == found.overall.other and found.overall.verdict == "unclear"
    assert found.verdict == found.per_class["fox"].verdict == "worse"
    assert [row.verdict for row in found.per_domain.values()] == ["unclear", "unclear"]
    assert len(found.differing) == 40
    assert {(e.label, e.predicted, e.other) for e in found.differing[:20]} == {
        ("fox", "cat", "fox")
    }
    same = evaluate(Reader(0), site, against=Reader(0), margin=0.1).against
    assert same.verdict == "same" and not same.differing
    strict = evaluate(Reader(0), site, against=Reader(0), margin=0.05).against
    assert strict.verdict == "unclear" and "rule out a loss of 9 points on class" in strict.summary


def test_a_class_that_was_dropped_is_a_loss(site):
    fewer = Reader(0, ("cat", "dog"))
    found = evaluate(fewer, site, against=Reader(0), report="r.html").against
    assert found.verdict == "worse" and found.per_class["fox"].accuracy == 0
    assert evaluate(Reader(0), site, against=fewer).against.verdict == "better"
    with pytest.raises(InputError, match="no class in common"):
        evaluate(fewer, site, against=Reader(0, ("0", "1")))


@pytest.mark.slow
def test_a_pipeline_stops_at_a_worse_model(good_run, quick, shapes, cli):
    site = shutil.copytree(shapes / "fog", Path("site"))
    weak = quick(method="erm", target="fog", steps=1, out="weak").run
    done = cli("evaluate", weak, site, "--against", good_run.run, "--fail-on", "worse")
    assert done.status == 3 and done.out.splitlines()[-1].startswith("It is worse on all images")
    itself = ["evaluate", good_run.run, site, "--against", good_run.run, "--fail-on"]
    assert cli(*itself, "unclear").status == cli(*itself, "worse", "--margin", 0).status == 0
    assert cli(*itself, "unclear", "--margin", 0).status == 3

    learned = quick(shapes, method="erm", sources="fog", steps=1, out="learned").run
    shutil.copytree(shapes / "paint", "site2/paint"), shutil.copytree(site, "site2/fog")
    result = cli("evaluate", weak, "site2", "--against", learned, "--json").json
    assert result["images"] == result["against"]["overall"]["images"] <= 160
    assert list(result["per_domain"]) == ["paint"]


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ("--fail-on worse", "needs --against"),
        ("--margin 0.1", "needs --against"),
        ("--against FILE --margin 5", "a fraction"),
        ("--against FILE --include-seen", "favour"),
        ("--against gone", "does not exist"),
        ("--against FILE", "too few"),
    ],
)
def test_a_comparison_that_could_show_nothing_is_refused(asked, cause, onnx_file, put, cli):
    words = [onnx_file if word == "FILE" else word for word in asked.split()]
    refused = cli("evaluate", onnx_file, put("disc/0.png", "cross/0.png"), *words)
    assert refused.status == 2 and cause in refused.err


def test_a_files_own_sources_are_doubted(onnx_file, few_shapes, cli):
    done = cli("evaluate", onnx_file, few_shapes / "paint", "--against", onnx_file)
    assert "The other model learned from paint" in done.err


@pytest.mark.slow
def test_the_comparison_in_a_browser(site, browser):
    evaluate(Reader(0), site, against=Reader(1), report="r.html")
    Path("frame.html").write_text(
        """<iframe src="r.html" width="400" onload="
        const page = this.contentDocument, all = s => [...page.querySelectorAll(s)];
        document.body.textContent = JSON.stringify([
          all('#differing img').filter(i => i.naturalWidth).length,
          all('#against .worse th').map(cell => cell.innerText),
          page.documentElement.scrollWidth <= 400,
          page.getElementById('differing').innerText.split('onerror=').length - 1])"></iframe>"""
    )
    seen = json.loads(browser("frame.html").split("<body>")[1].split("</body>")[0])
    assert seen == [40, ["class fox"], True, 40]
