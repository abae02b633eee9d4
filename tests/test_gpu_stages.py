"""The stages of `./dev gpu`, with small programs in place of those that need a GPU."""

import runpy
import sys
from pathlib import Path

import pytest
import typer

from modekit.cli.app import app
from modekit.train.methods.registry import METHODS

SAVES_WHEN_STOPPED = """
import pathlib, signal, sys, time
saved = pathlib.Path("saved")
signal.signal(signal.SIGTERM, lambda *_: (saved.touch(), sys.exit(1)))
time.sleep(0 if saved.exists() else 60)
"""


@pytest.fixture
def gpu(repository):
    return runpy.run_path(str(repository / "benchmarks/gpu.py"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
def test_stages_stop_on_time_and_go_on(gpu):
    programs = {
        "once": "open('once', 'x'); print('a figure')",
        "broken": "open('saved')",
        "long": SAVES_WHEN_STOPPED,
        "last": "",
    }
    stages = {name: [sys.executable, "-S", "-c", code] for name, code in programs.items()}
    first = gpu["run_stages"](stages, Path("out"), 3)
    assert list(first.values()) == ["finished", "failed", "stopped", "not begun"]
    assert set(gpu["run_stages"](stages, Path("out"), 60).values()) == {"finished"}
    assert Path("out/once.txt").read_text() == "a figure\n"


def test_the_plan_has_each_method_in_commands_that_parse(gpu):
    stages = gpu["plan"](Path("PACS"), Path("out"), 1)
    methods = ["erm", "mode-f", "mode-a", *({"mode-x"} & METHODS.keys())]
    assert list(stages)[-len(methods) - 1 :] == [*(f"pacs-{m}-1" for m in methods), "table-1"]
    commands = typer.main.get_command(app).commands
    for _, script, *words in stages.values():
        if words[0] == "modekit.cli":
            commands[words[1]].make_context(words[1], list(map(str, words[2:])))
        else:
            assert script == "-m" or script.is_file()
