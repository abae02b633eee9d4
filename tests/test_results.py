"""The published figures are those of the committed records."""

import json
import re
import runpy
from pathlib import Path

import pytest

from modekit.train.config.compare import changed_settings
from modekit.train.sweep.variants import read_variants


@pytest.fixture
def answers(repository):
    return runpy.run_path(str(repository / "results/answers.py"))


def test_the_published_comparisons_are_what_the_records_give(answers, repository):
    def figures(lines):
        rows = (re.search(r"\| `[^`]+` \| `[^`]+` \| \d+ \| [+-].*", line) for line in lines)
        return {row[0] for row in rows if row}

    published = figures((repository / "docs/results.md").read_text().splitlines())
    assert published and published == figures(answers["lines"]())


def test_the_published_table_of_methods_is_what_the_records_give(repository):
    table = "\n".join(runpy.run_path(str(repository / "results/rivals.py"))["lines"]())

    assert table in (repository / "docs/results.md").read_text()


def test_the_published_rank_correlations_are_what_the_records_give(repository):
    benchmark = runpy.run_path(str(repository / "benchmarks/exploration.py"))
    table = list(benchmark["lines"](benchmark["stored"]()))

    assert len(table) > 2 and "\n".join(table) in (repository / "docs/results.md").read_text()


@pytest.mark.parametrize(
    ("differences", "judged"),
    [
        ([1, 2, 3], ("+2.0", "-0.5 to +4.5", "unclear")),  # t is 4.303 with two degrees of freedom
        ([2, 3, 4], ("+3.0", "+0.5 to +5.5", "**above**")),
        ([-2, -3, -4], ("-3.0", "-5.5 to -0.5", "**below**")),
        ([9], ("+9.0", "", "unclear")),
        ([], ("", "", "not run")),
    ],
)
def test_no_difference_is_claimed_inside_the_spread(answers, differences, judged):
    assert answers["judge"](differences) == judged


def test_each_published_sweep_has_the_settings_of_its_file(repository, monkeypatch):
    monkeypatch.chdir(repository)
    plans = [*Path("results").glob("*/sweep.json"), *Path("results").glob("*/sets/*/sweep.json")]
    assert plans
    for plan in plans:
        file = Path("results", f"{plan.parts[1]}.toml")
        variants = read_variants({}, None, file, {"device": "cpu"}, {}, None, False)[1]
        stored = json.loads(plan.read_text())["variants"]
        for variant in (each for each in variants if each.name in stored):
            changes = changed_settings(stored[variant.name], variant.stored)
            assert [c for c in changes if not c.endswith("auto")] == [], (file, variant.name)
