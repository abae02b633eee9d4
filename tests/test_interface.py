"""Scripts for a release's commands keep working: `interface.json` has their flags and keys."""

import json
from pathlib import Path

import pytest
import typer

from modekit.cli.app import app
from modekit.core.data.shapes import draw_shapes

FIXTURES = Path(__file__).parent / "fixtures" / "format-1"
RELEASED = json.loads((FIXTURES / "interface.json").read_text())


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_flag_is_still_taken(command):
    parameters = typer.main.get_command(app).commands[command].params
    flags = {flag for each in parameters for flag in (*each.opts, *each.secondary_opts)}
    assert set(RELEASED["flags"][command].split()) <= flags


def keys(document, prefix=""):
    if isinstance(document, list):
        return set().union(*(keys(item, prefix) for item in document))
    if not isinstance(document, dict):
        return set()
    nested = (keys(value, f"{prefix}{key}.") for key, value in document.items())
    return {prefix + key for key in document}.union(*nested)


@pytest.mark.slow
def test_every_json_key_is_still_printed(traced_once, cli):
    draw_shapes(Path("DATA"), each=13)
    for line, listed in RELEASED["json"].items():
        words = [FIXTURES / "sweep" if word == "SWEEP" else word for word in line.split()]
        assert set(listed.split()) <= keys(cli(*words, "--json").json), line
