"""Each block of commands or of Python in the manual runs, page by page, at a small size.

A block whose first line is a comment with a file's name is saved as that file. One that starts with
"# Needs" says what a test cannot give it, such as a download.
"""

import functools
import json
import queue
import re
import runpy
import shlex
import shutil
import subprocess
import threading
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import modekit
import modekit.train
from modekit.core import InputError
from modekit.core.data.shapes import draw_shape
from modekit.export import export
from modekit.infer import Predictor
from modekit.infer.server import serve
from modekit.train import explore, load_run

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SMALL = {"backbone": "convnet", "size": 16, "device": "cpu", "steps": 4, "batch_size": 8}
FLAGS = [f"--set={key}={value}" for key, value in SMALL.items()]
SHRINK = {"train": FLAGS, "sweep": [*FLAGS, "--targets=sketch", "--seeds=1"]}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="session")
def examples(tmp_path_factory):
    """The files that the manual's examples take for granted."""
    root, random = tmp_path_factory.mktemp("manual"), np.random.default_rng(0)
    styles = {"SITES/north": "chalk", "SITES/south": "paint", "NEW_SITE": "fog", "LABELLED": "fog"}
    for folder, style in styles.items():
        for name, shape in (("defective", "cross"), ("sound", "disc")):
            (root / folder / name).mkdir(parents=True)
            for number in range(60):
                draw_shape(shape, style, random).save(root / folder / name / f"{number}.png")
    shutil.copytree(root / "SITES", root / "DATA")
    shutil.copytree(root / "NEW_SITE", root / "DATA/sketch")
    for name, original in {"BLOOD": "DATA", "SOLAR": "DATA", "MORE": "LABELLED"}.items():
        shutil.copytree(root / original, root / name)
    for name in ("THIS_WEEK", "WHEN_ACCEPTED"):
        shutil.copytree(root / "NEW_SITE", root / name)
    exif = Image.Exif()
    exif[0x0112] = 6
    for name in ("photo.jpg", "a.jpg", "b.png"):
        draw_shape("disc", "paint", random).resize((900, 600)).save(root / name, exif=exif)
    settings = SMALL | {"steps": 40}
    run = modekit.train.train(root / "DATA", target="sketch", out=root / "RUN", settings=settings)
    export(run.run, out=root / "model.onnx")
    return root


@pytest.fixture
def manual(examples, cli, fill_in, monkeypatch, sweeps_in_process, traced_once, tiny_short_names):
    """Runs a page. Returns what its commands printed, and the names that its Python left."""
    shutil.copytree(examples, ".", dirs_exist_ok=True)
    found, stack = SimpleNamespace(printed="", names={}, host="127.0.0.1:8000"), ExitStack()

    def small(function):
        @functools.wraps(function)
        def call(*arguments, settings=(), **options):
            return function(*arguments, settings=SMALL | dict(settings), **options)

        return call

    def start_server(model):
        urls, stop = queue.Queue(), threading.Event()
        options = {"port": 0, "on_ready": urls.put, "stop": stop}
        (thread := threading.Thread(target=serve, args=[model], kwargs=options)).start()
        stack.callback(thread.join)
        stack.callback(stop.set)
        found.host = urls.get(timeout=60).removeprefix("http://")

    def run_line(line):
        program, command, *words = shlex.split(line.replace("localhost:8000", found.host), True)
        if program == "curl":
            if not shutil.which("curl"):
                pytest.skip("no curl on PATH")
            curl = ["curl", "--silent", "--fail", "--noproxy", "*", command, *words]
            return subprocess.check_output(curl, text=True)
        assert program == "modekit", f"Run this, or mark its block: {line}"
        if command == "serve":
            return start_server(*words) or ""
        inherits = {"probe", "--init"} & set(words)
        done = cli(command, *words, *([] if inherits else SHRINK.get(command, [])))
        assert done.status in ((0, 3) if "--fail-on" in words else (0,)), (line, done.err)
        if command == "label":
            fill_in()
        return done.out

    def run_python(code):
        with monkeypatch.context() as patch:
            for name in ("train", "train_auto"):
                patch.setattr(modekit.train, name, small(getattr(modekit.train, name)))
            label = modekit.Model.label
            patch.setattr(modekit.Model, "label", lambda *given: fill_in(label(*given).path))
            if ".label(" in code:
                Path("labels.csv").unlink(missing_ok=True)
            exec(code.replace("127.0.0.1:8000", found.host), found.names)

    def run(page):
        for language, code in FENCE.findall(page.read_text()):
            assert language in ("sh", "python", "toml", "text", "json", "csv"), code
            if file := re.match(r"# (\S+\.(py|toml))\n", code):
                Path(file[1]).write_text(code)
            elif language in ("sh", "python", "toml") and not code.startswith("# Needs "):
                assert language != "toml", f"Name this file, and use it: {code}"
                if language == "python":
                    run_python(code)
                else:
                    found.printed += "".join(map(run_line, code.splitlines()))
        return found

    with stack:
        yield run


def readme(found):
    adapted = load_run("adapted").card
    assert adapted.adapted[0].parent == "best" and len(adapted.site.labels) == 50
    assert Predictor("model.onnx").card.operating_point.label == "defective"
    assert found.names["adapted"].result.after.site_labels == 50
    assert "Theorem 2" in Path("report.html").read_text()


def deployment(found):
    [expected] = Predictor("model.onnx", device="cpu").predict("photo.jpg")
    np.testing.assert_allclose(found.names["probabilities"], expected.probabilities, atol=1e-6)
    assert len(Path("predictions.csv").read_text().splitlines()) == 121


def python(found):
    result, diagnosis = found.names["result"], found.names["diagnosis"]
    assert diagnosis.check.accuracy == result.target_accuracy
    assert load_run(result.run).card.method == "mode-f"
    with pytest.raises(InputError, match="mechanism ColourStyle"):
        explore(result.run)
    assert found.names["diagnosis"].style == "ColourStyle"
    assert found.names["nearest"].distance < 3
    assert len(Path("agree.py").read_text().splitlines()) <= 30
    metrics = [json.loads(path.read_text()) for path in Path("runs").glob("*/metrics.jsonl")]
    [own] = (each for each in metrics if "gap" in each)
    assert own["gap"] > 0 and own["loss"] == pytest.approx(own["risk"] + 2 * own["gap"])
    assert any(each.get("chosen/haze.py:Haze") for each in metrics)
    assert "2 are finished" in found.printed


def sweeps(found):
    rows = re.findall(r"^\| (\S+)", found.printed, re.MULTILINE)
    assert rows[-5:] == ["erm", "mode-f", "ccfp", "erm-swad", "random"]
    assert "Runs: 40," in found.printed


def serving(found):
    assert '"path":"b.png"' in found.printed.replace(" ", "")


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_its_examples_run(page, manual):
    found = manual(page)
    checks = {each.__name__: each for each in (readme, deployment, python, sweeps, serving)}
    if check := checks.get(page.stem.lower()):
        check(found)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_no_link_is_broken(page):
    broken = []
    for link in re.findall(r"\]\((?!http)([^)]+)\)", FENCE.sub("", page.read_text())):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\| \[.*?\]\((docs/.*?)\)", (ROOT / "README.md").read_text()))
    assert listed == {f"docs/{page.name}" for page in PAGES[1:]}


@pytest.mark.slow
def test_the_scripts_in_examples(examples, capsys, sweeps_in_process, traced_once):
    small = {key: value for key, value in SMALL.items() if key != "steps"} | {"epochs": 1}
    researcher = runpy.run_path(str(ROOT / "examples/researcher.py"))["main"]
    researcher(examples / "DATA", seeds=1, **small)
    shown = capsys.readouterr().out
    assert "| mixstyle" in shown and "mode-x: the" in shown
