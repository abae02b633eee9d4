"""A sweep goes on only with its own data and settings, and recovers from failures."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
from filelock import FileLock

from modekit.core import InputError
from modekit.train.sweep import run, sweep, table

SMALL = {"backbone": "convnet", "size": 16, "batch_size": 4, "device": "cpu", "steps": 2}
FILES = [f"{site}/{name}/{n}.png" for site in "ab" for name in ("cat", "dog") for n in range(3)]


@pytest.fixture
def again(put, sweeps_in_process):
    """A sweep of one run, which is made in this process."""
    put(*FILES)

    def go(data="data", out="out", seeds=1, **settings):
        asked = {"methods": "erm", "targets": "a", "seeds": seeds}
        return sweep(data, out=out, settings=SMALL | settings, **asked)

    return go


def swap_labels(site):
    cat, dog = (Path("data", site, name, "0.png") for name in ("cat", "dog"))
    first, second = cat.read_bytes(), dog.read_bytes()
    cat.write_bytes(second)
    dog.write_bytes(first)


def test_other_data_with_equal_counts_is_refused_and_a_copy_is_not(again, put):
    again()
    Path(shutil.copytree("data", "copy"), "a/cat/0.png").rename("copy/a/cat/renamed.png")
    assert again("copy").finished == 1
    swap_labels("a")
    with pytest.raises(InputError, match="labels or splits of a have changed"):
        again(seeds=2)
    again(out="other")
    with pytest.raises(InputError, match="the data set differs"):
        table(["out", "other"])
    put("b/dog/1.png", root=Path("copy"))
    with pytest.raises(InputError, match="of b have changed"):
        again("copy")


def test_data_that_changes_while_the_sweep_runs(again, monkeypatch):
    make = run.run_locally
    monkeypatch.setattr(run, "run_locally", lambda *given: (swap_labels("b"), make(*given)))
    [failure] = again().failures
    assert "b changed while the sweep ran" in failure.message


def test_a_sweep_without_digests_is_checked_against_its_runs(again):
    again()
    plan = json.loads(Path("out/sweep.json").read_text())
    Path("out/sweep.json").write_text(json.dumps({k: v for k, v in plan.items() if k != "data"}))
    Path("data/b/cat/0.png").rename("data/b/dog/9.png")
    with pytest.raises(InputError, match="relabelled: b/cat/0.png"):
        again()
    Path("data/b/dog/9.png").rename("data/b/cat/0.png")
    assert again().finished == 1
    assert json.loads(Path("out/sweep.json").read_text()) == plan


def test_failed_runs_are_repeated_with_a_better_setting_and_other_data(again):
    assert len(again(seeds=2, lr=1e30).failures) == 2
    with FileLock("out/runs/erm_a_seed0_draw0/.lock"), pytest.raises(InputError, match="being"):
        again()
    assert again(lr=1e31).failures
    swap_labels("b")
    assert again(lr=1e31).failures and again().finished == 1
    assert table("out").rows[0].mean.complete
    assert len(list(Path("out/replaced").glob("*/run.json"))) == 4


def test_the_advice_for_a_damaged_plan_works_and_mixes_nothing(again):
    again()
    before, record = table("out"), Path("out/records/erm_a_seed0_draw0.json").read_bytes()
    Path("out/sweep.json").write_bytes(b'{"form\xff')
    with pytest.raises(InputError, match="Delete it, and repeat"):
        again()
    Path("out/sweep.json").unlink()
    with pytest.raises(InputError, match="steps was 2, and is now 3"):
        again(steps=3)
    swap_labels("a")
    with pytest.raises(InputError, match="the data set differs"):
        again()
    swap_labels("a")
    assert again().finished == 1 and table("out") == before
    assert Path("out/records/erm_a_seed0_draw0.json").read_bytes() == record


@pytest.mark.parametrize(
    ("old", "new", "data"),
    [
        ("data/b", b"data/s\xfcd", b"data"),
        ("data/b/cat", b"data/b/caf\xe9", b"data"),
        ("data", b"donn\xe9es", b"donn\xe9es"),
    ],
)
def test_a_name_that_is_not_utf8_is_refused_at_once(old, new, data, again):
    Path(old).rename(os.fsdecode(new))
    with pytest.raises(InputError, match="UTF-8"):
        again(os.fsdecode(data))
    assert not Path("out").exists()


def test_a_sweep_reports_doubtful_classes_before_it_starts(cli, put):
    put(*(file.replace("cat", "left").replace("dog", "right") for file in FILES))
    options = [f"--set={key}={value}" for key, value in SMALL.items()]
    outcome = cli(
        "sweep",
        "data",
        "--methods=erm",
        "--out=out",
        "--dry-run",
        "--set=augment.flip=true",
        *options,
    )
    assert "mirrored-classes" in outcome.err and "Classes: left, right" in outcome.err


KILLER = """
import os, signal, time
from modekit.train.methods.erm import ERM

class Killer(ERM):
    def loss(self, batch):
        if batch.step == 1:
            open("worker", "w").write(str(os.getpid()))
            os.kill(os.getppid(), signal.SIGKILL)
        return super().loss(batch)
"""


@pytest.mark.slow
def test_the_worker_of_a_killed_sweep_saves_and_stops(process, put):
    Path("own.py").write_text(KILLER)
    options = [f"--set={key}={value}" for key, value in (SMALL | {"steps": 10**6}).items()]
    process("sweep", put(*FILES), "--methods=own.py:Killer", "--out=out", *options).communicate()
    [messages], deadline = Path("out/logs").iterdir(), time.monotonic() + 60
    while "and saved" not in messages.read_text():
        if time.monotonic() > deadline:
            os.kill(int(Path("worker").read_text()), 9)
            pytest.fail("The worker went on")
        time.sleep(0.1)
