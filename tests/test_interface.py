"""A program written against a release keeps working.

`interface.json` lists what the release had: its public names with their arguments and fields, its
flags, and the keys that its commands printed.
"""

import json
from dataclasses import fields, is_dataclass
from inspect import Parameter, signature
from pathlib import Path
from pkgutil import resolve_name

import pytest
import typer

from modekit.cli.app import app
from modekit.core.data.shapes import draw_shapes

FIXTURES = Path(__file__).parent / "fixtures" / "format-1"
RELEASED = json.loads((FIXTURES / "interface.json").read_text())


def test_every_call_still_binds():
    """In the list, `*name` is a keyword alone, and `name=` has a default."""
    for name, listed in RELEASED["functions"].items():
        now = dict(signature(resolve_name(f"modekit.{name}")).parameters)
        now.pop("self", None)
        in_order = [key for key, each in now.items() if each.kind is not Parameter.KEYWORD_ONLY]
        positional = [word.strip("=") for word in listed.split() if not word.startswith("*")]
        assert in_order[: len(positional)] == positional, name
        assert now.keys() >= {word.strip("*=") for word in listed.split()}, name
        required = {key for key, each in now.items() if each.default is Parameter.empty}
        assert required <= {word.strip("*") for word in listed.split()}, name


def test_every_class_keeps_its_fields_and_members():
    for name, listed in RELEASED["classes"].items():
        kind = resolve_name(f"modekit.{name}")
        named = [f.name for f in fields(kind)] if is_dataclass(kind) else []
        assert set(listed.split()) <= {*dir(kind), *named, *getattr(kind, "model_fields", ())}, name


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


def test_every_json_key_is_still_printed(traced_once, cli):
    draw_shapes(Path("DATA"), each=13)
    for line, listed in RELEASED["json"].items():
        words = [FIXTURES / "sweep" if word == "SWEEP" else word for word in line.split()]
        assert set(listed.split()) <= keys(cli(*words, "--json").json), line
