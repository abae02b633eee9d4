"""The lists of requirements, and how `./dev` chooses its torch."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PYTHON = """#!/bin/sh
echo "$*" >>calls
case "$*" in *show*) exit 1 ;; *+cpu*) exit $INDEX_STATUS ;; esac
"""


def test_the_install_for_cpus_has_the_dependencies_and_their_bounds(repository):
    project = tomllib.loads((repository / "pyproject.toml").read_text())["project"]
    texts = [(repository / f"requirements-{name}.txt").read_text() for name in ("infer", "cpu")]
    listed = {line for text in texts for line in text.splitlines()}
    left_out = ("onnxruntime-gpu", "imagecodecs")
    wanted = (Requirement(line) for line in project["dependencies"])
    assert {f"{r.name}{r.specifier}" for r in wanted if r.name not in left_out} <= listed


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere PyPI's torch has no CUDA")
@pytest.mark.parametrize(("gpu", "status"), [(False, 0), (False, 1), (True, 0)])
def test_dev_takes_torch_for_cpus_where_it_can(gpu, status, repository):
    programs = Path(".venv/bin").absolute()
    for folder in (programs, "cli", "core", "export", "infer", "theory", "train"):
        Path(folder).mkdir(parents=True)
    for name in ("dev", "pyproject.toml", "constraints.txt", "api.py"):
        shutil.copy(repository / name, name)
    for name in ["python", "modekit", *["nvidia-smi"] * gpu]:
        (programs / name).write_text(PYTHON)
        (programs / name).chmod(0o755)
    for name in ("bash", "cat", "cksum", "dirname", "find", "sed", "sort", "uname"):
        (programs / name).symlink_to(shutil.which(name))
    environment = {"PATH": str(programs), "INDEX_STATUS": str(status)}
    done = subprocess.run(["./dev", "demo"], env=environment, capture_output=True, text=True)
    calls = Path("calls").read_text()
    assert done.returncode == 0 and "--editable" in calls, done.stderr
    assert calls.count("+cpu") == (0 if gpu else 2)
    assert ("out of reach" in done.stderr) == bool(status)
