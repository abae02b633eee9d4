"""Watching a site over the weeks."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from modekit.core.data.shapes import SHAPES, draw_shape
from modekit.export import export
from modekit.theory.diagnosis.changes import rate_changes


def week(name, discs=0.05, images=120, style="chalk"):
    """A batch with this share of discs."""
    random = np.random.default_rng(list(name.encode()))
    others = [shape for shape in SHAPES if shape != "disc"]
    Path(name).mkdir()
    for number in range(images):
        shape = "disc" if number < discs * images else others[number % 3]
        draw_shape(shape, style, random).save(f"{name}/{number}.png")
    return name


@pytest.fixture
def check(cli, onnx_file):
    def run(batch, *options, model=onnx_file):
        return cli("diagnose", model, "--target", batch, "--history", "h.jsonl", *options)

    return run


def lines():
    return Path("h.jsonl").read_text().splitlines()


@pytest.mark.slow
def test_a_rising_class_trips_the_alarm_and_does_not_become_the_usual(check, cli, good_run):
    def status(batch, level):
        return check(batch, "--fail-on", level, model=good_run.run).status

    assert [status(week(name), "shifted") for name in ("1", "2")] == [0, 0]
    week("3", discs=0.4)
    assert [status("3", level) for level in ("shifted", "rate", "far")] == [3, 3, 0]
    assert status(week("4"), "rate") == 0
    records = list(map(json.loads, lines()))
    assert [each["changed_rates"] for each in records] == [[], [], *[["disc"]] * 3, []]
    assert sum(records[0]["predicted"].values()) == 120
    done = cli("diagnose", good_run.run, "--target", "3", "--baseline", "1", "--fail-on", "shifted")
    assert done.status == 3 and re.search(r"disc has risen from \d% in the baseline", done.out)


def test_chance_rarely_changes_a_rate():
    random, mix = np.random.default_rng(0), [0.05, 0.15, 0.8]
    counts = [random.multinomial(images, mix, 300) for images in (40, 200)]
    assert sum(bool(rate_changes(*pair, "abc")) for pair in zip(*counts, strict=True)) <= 3


def test_a_half_written_line_is_passed_over_and_kept(check):
    check(week("1", images=20))
    [whole] = lines()
    Path("h.jsonl").write_text(f"{whole}\n{whole[:70]}")
    for count in (3, 4):
        done = check("1")
        assert done.status == 0 and "line 2 is incomplete" in done.err
        assert lines()[:2] == [whole, whole[:70]] and len(lines()) == count
    assert json.loads(lines()[2])["target"] == "1"


def test_another_models_history_or_another_file_is_refused_and_kept(check, cli, mode_run, good_run):
    check(week("1", images=20))
    assert check("1", model=good_run.run).status == 0  # the file's own run
    before = lines()
    done = check("1", model=mode_run.run)
    assert done.status == 2 and "of another model" in done.err and lines() == before
    for text in ('{"path": "a.png", "label": "disc"}', "my notes"):
        Path("h.jsonl").write_text(text)
        done = check("1")
        assert done.status == 2 and "line 1: this is no" in done.err and lines() == [text]
    assert ".jsonl" in cli("diagnose", good_run.run, "--history", "h.csv").err


@pytest.mark.slow
def test_the_weeks_in_a_browser(check, browser, good_run, traced_once):
    model, name = export(good_run.run, out="model.onnx", unknown=True).path, "<img src=x> $a$"
    check(week("1"), model=model)
    check(shutil.move(week("2", discs=0.5), name), model=model)
    found = check(
        week("3", images=30, style="fog"), "--report", "r.html", "--json", model=model
    ).json
    assert found["unknown"] > json.loads(lines()[0])["unknown"]
    Path("frame.html").write_text(
        """<iframe src="r.html" onload="const page = this.contentDocument;
        document.body.textContent = [page.getElementById('history').naturalWidth,
          ...[...page.getElementById('checks').rows].map(row => row.cells[1].textContent),
          page.getElementById('checks').rows[2].cells[6].textContent].join('|')"></iframe>"""
    )
    width, *cells = browser("frame.html").split("<body>")[1].split("</body>")[0].split("|")
    assert int(width) > 500 and cells[:4] == ["batch", "3", "&lt;img src=x&gt; $a$", "1"]
    assert cells[4].startswith("disc ")
