"""The selection rules and the table, on records whose answers are worked out here."""

import csv
import io
import json
from pathlib import Path

import pytest
import torch

from modekit.core import InputError
from modekit.train.hardware.devices import hardware_name
from modekit.train.sweep import format_table, table
from modekit.train.sweep.folder import SweepFolder
from modekit.train.sweep.records import Checkpoint, Job, Record, SweepManifest


def record(variant, target, seed, *points, draw=0, held_out=None, kept=0, pace=1.0, on="cpu"):
    """Each point is (step, validation, reported, oracle)."""
    checkpoints = [dict(zip(Checkpoint.model_fields, point, strict=False)) for point in points]
    return Record(
        job=Job(variant=variant, target=target, seed=seed, draw=draw, held_out=held_out),
        drawn={"optimizer.lr": draw / 10} if draw else {},
        sources=[name for name in "abc" if name not in (target, held_out)],
        size=(8, 8),
        steps=points[-1][0],
        kept_step=points[kept][0],
        target_accuracy=0,
        seconds_per_step=pace,
        seconds=60 * pace,
        hardware=on,
        checkpoints=checkpoints,
    )


def single(variant, target, seed, accuracy, **more):
    return record(variant, target, seed, (1, 0.9, accuracy, 0.5), **more)


def store(path, records, missing=(), images=10, **settings):
    folder, jobs = SweepFolder(Path(path)), [each.job for each in [*records, *missing]]
    variants = {job.variant: settings for job in jobs}
    folder.extend(SweepManifest(domains=dict.fromkeys("abc", images), variants=variants, jobs=jobs))
    for each in records:
        folder.write(each)
    return path


@pytest.fixture
def disputed():
    """Each rule has its own winner, and none is the best on the reported part (0.99)."""

    def helper(draw, source, early, late):  # on fewer sources, so with fewer steps
        points = (7, 1, early, 1), (14, 1, late, 1)
        return record("erm", "c", 0, *points, draw=draw, held_out=source)

    return [
        record("erm", "c", 0, (10, 0.95, 0.61, 0.99), (20, 0.90, 0.62, 0.50)),
        record("erm", "c", 0, (10, 0.80, 0.99, 0.10), (20, 0.85, 0.72, 0.70), draw=1, kept=1),
        record("erm", "c", 0, (10, 0.70, 0.81, 0.20), (20, 0.75, 0.82, 0.60), draw=2, kept=1),
        *(helper(0, "a", 0.9, 0.5), helper(0, "b", 0.1, 0.5)),  # means 0.5 and 0.5
        *(helper(1, "a", 0.4, 0.4), helper(1, "b", 0.4, 0.7)),  # 0.4 and 0.55
        *(helper(2, "a", 0.6, 0.8), helper(2, "b", 0.6, 0.2)),  # 0.6 and 0.5
    ]


@pytest.mark.parametrize(
    ("rule", "answer"),
    [("validation", (0, 10, 0.61)), ("oracle", (1, 20, 0.72)), ("leave-one-out", (2, 10, 0.81))],
)
def test_the_rules_disagree(rule, answer, disputed):
    [row] = table(store("sweep", disputed), select=rule).rows
    [chosen] = row.chosen
    assert (chosen.draw, chosen.step, row.mean.mean) == answer and row.mean.complete


def test_a_draw_without_all_its_helpers_cannot_win(disputed):
    store("sweep", disputed[:-1], missing=disputed[-1:])
    figure = table("sweep", select="leave-one-out").rows[0].mean
    assert (figure.mean, figure.complete) == (0.72, False)
    assert table("sweep").rows[0].mean.complete


@pytest.mark.parametrize("format", ["text", "markdown", "latex", "csv", "json"])
def test_every_format_names_the_oracle_and_the_chosen_settings(format, disputed, cli):
    store("sweep", disputed)
    out = cli("table", "sweep", "--select", "oracle", "--format", format).out
    assert "oracle" in out.lower() and "optimizer.lr" in out and "72" in out
    assert "oracle" not in cli("table", "sweep", "--format", format).out.lower()


@pytest.fixture
def two_methods():
    scores = {"erm": [(0.5, 0.7), (0.7, 0.9)], "new": [(0.6, 0.8), (0.7, 1.0)]}
    return [
        single(name, target, seed, accuracy, pace=3 if name == "new" else 1)
        for name, seeds in scores.items()
        for seed, pair in enumerate(seeds)
        for target, accuracy in zip("ab", pair, strict=True)
    ]


def test_means_errors_and_paired_differences(two_methods):
    first, second = ([r for r in two_methods if r.job.seed == seed] for seed in (0, 1))
    erm, new = table([store("one", first), store("two", second), "one"]).rows
    assert (erm.targets["a"].mean, erm.targets["a"].error) == pytest.approx((0.6, 0.1))
    assert (erm.mean.mean, erm.mean.error, erm.mean.seeds) == pytest.approx((0.7, 0.1, 2))
    # The seeds' means are 0.7 - 0.6 and 0.85 - 0.8: pairing removes most of their spread.
    assert (new.difference.mean, new.difference.error) == pytest.approx((0.075, 0.025))
    published = table(["one", "two"], errors="domainbed").rows[0]
    assert published.mean.error == pytest.approx(0.1 / 2**0.5)
    assert (new.cost, new.minutes, erm.difference) == (3, 3, None)
    assert table("one", baseline="new").rows[0].difference.mean == pytest.approx(-0.1)


def test_times_are_compared_on_like_hardware_alone():
    slow = [single("erm", "a", 0, 0.5, pace=10.0), single("new", "a", 0, 0.5, pace=30.0)]
    fast = [single("erm", "a", seed, 0.5, on="gpu") for seed in (1, 2)]
    alike, mixed = table(store("alike", slow)), table(store("mixed", slow + fast))
    assert alike.rows[1].cost == mixed.rows[1].cost == 3
    assert ["different hardware" in format_table(each) for each in (alike, mixed)] == [False, True]


def test_processors_with_the_same_instructions_are_told_apart(monkeypatch):
    names = set()
    for model, cache in (("AMD EPYC", 32768), ("AMD EPYC", 49152), ("Intel Xeon", 49152)):
        found = {"cpu_name": model, "l1d_cache_size": cache}
        monkeypatch.setattr(torch.cpu, "get_capabilities", found.copy)
        names.add(hardware_name(torch.device("cpu")))
    assert len(names) == 3


def test_missing_runs_are_marked_and_never_flatter_the_mean(two_methods, cli):
    store("sweep", two_methods[:6] + two_methods[7:], missing=two_methods[6:7])
    line = cli("table", "sweep").out.splitlines()[-1].split()
    assert line == ["new", "60.0*", "90.0", "±", "10.0", "70.0*", "+10.0*", "3", "3"]


def test_folders_that_do_not_belong_together(two_methods):
    store("one", two_methods, steps=5)
    with pytest.raises(InputError, match="steps was 5, and is now 6"):
        table(["one", store("two", two_methods, steps=6)])
    with pytest.raises(InputError, match="the data set differs"):
        table(["one", store("three", two_methods, images=11)])
    with pytest.raises(InputError, match="Repeat them with --leave-one-out"):
        table("one", select="leave-one-out")
    with pytest.raises(InputError, match="not a sweep"):
        table(".")
    next(Path("one/records").iterdir()).write_text("{")
    with pytest.raises(InputError, match=r"records.*json is damaged"):
        table("one")


def test_names_stay_text(cli):
    name = "=a|b_\\input{x}<i>&%"
    result = table(store("sweep", [single(name, "a", 0, 0.5), single("../Up", "a", 0, 0.5)]))
    assert len(list(Path("sweep/records").iterdir())) == 2
    assert r"| =a\|b\_\\input{x}\<i\>\&% | 50.0 |" in format_table(result)
    escaped = r"=a\textbar{}b\_\textbackslash{}input\{x\}\textless{}i\textgreater{}\&\% & 50.0"
    assert escaped in format_table(result, "latex")
    row = next(csv.DictReader(io.StringIO(format_table(result, "csv"))))
    assert (row["method"], row["mean"], row["error"]) == (f"'{name}", "0.5", "")
    assert json.loads(cli("table", "sweep", "--json").out)["rows"][0]["method"] == name
