import importlib
import json
import re
import shutil
import site
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest

from modekit.core.data.shapes import SHAPES

PACKAGES = ["cli", "core", "export", "infer", "theory", "train"]


def run(*command):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_package_is_listed(repository):
    listed = tomllib.loads((repository / "pyproject.toml").read_text())["tool"]["setuptools"]
    folders = {path.parent for top in PACKAGES for path in (repository / top).rglob("*.py")}
    found = {".".join(["modekit", *folder.relative_to(repository).parts]) for folder in folders}
    assert found | {"modekit"} == set(listed["packages"])


@pytest.mark.parametrize(
    "package", ["core", "export", "infer", "infer.server", "theory", "train", "train.sweep"]
)
def test_every_public_name_is_in_the_manual(package, repository):
    words = set(re.findall(r"\w+", (repository / "docs/python.md").read_text()))
    assert set(importlib.import_module(f"modekit.{package}").__all__) <= words


@pytest.fixture(scope="module")
def source(repository, tmp_path_factory):
    """A git repository with the sources as they are now."""
    root = tmp_path_factory.mktemp("source")
    for name in PACKAGES:
        shutil.copytree(
            repository / name, root / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "__init__.py", "api.py", "py.typed"):
        shutil.copy(repository / name, root)
    git = ["git", "-C", root, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Sources"]):
        run(*git, *command)
    return root


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, source)
    return next(folder.glob("*.whl"))


def environment(*requirements):
    venv.create("env", symlinks=True)
    python = Path("env/bin/python").absolute()
    run(sys.executable, "-m", "pip", "--python", python, "install", *requirements)
    return python


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_demo_runs_outside_the_checkout(way, wheel, source):
    python = environment("--no-deps", wheel if way == "wheel" else f"git+{source.as_uri()}")
    # The dependencies are borrowed, as torch takes gigabytes. The editable modekit is not.
    [packages] = Path("env/lib").glob("*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    assert run(python, "-c", "import modekit.cli as c; print(c.__file__)").startswith(
        str(Path.cwd())
    )
    shown = run("env/bin/modekit", "demo", "--steps", 10)
    assert len(shown.splitlines()) <= 45
    assert all(part in shown for part in ("ERM", "MODE-X", "Estimated accuracy", "report.html"))
    assert [row.split()[0] for row in shown.splitlines()[-4:]] == list(SHAPES)
    assert len(Path("modekit-demo/predictions.csv").read_text().splitlines()) == 401


@pytest.mark.slow
def test_the_install_without_torch(wheel, repository, onnx_file, good_run, shapes):
    environment("--no-compile", "-r", repository / "requirements-infer.txt")
    environment("--no-deps", wheel)
    assert not list(Path("env/lib").glob("*/site-packages/torch"))

    def modekit(*arguments):
        return json.loads(run("env/bin/modekit", *arguments, "--json"))

    fog = shapes / "fog"
    assert len(modekit("predict", onnx_file, fog)["predictions"]) == 160
    scored = modekit("evaluate", onnx_file, fog, "--confusion", "c.png")
    assert scored["accuracy"] == good_run.target_accuracy
    assert modekit("bound", onnx_file, "--target", fog, "--report", "r.html")["verdict"] != "near"
    assert modekit("label", onnx_file, "--target", fog)["images"] == 50
    assert modekit("diagnose", onnx_file, "--target", fog, "--referee", onnx_file)["changes"]
    assert not modekit("doctor")["findings"][0]["works"]
    refused = subprocess.run(["env/bin/modekit", "train", shapes], capture_output=True, text=True)
    assert refused.returncode == 2 and "install for inference" in refused.stderr
