import os
import shutil
import signal
from pathlib import Path

import pytest

from modekit.core import check
from modekit.core.files import remove_partials, replacing, scratch_folder
from modekit.core.outputs import protect
from modekit.core.stopping import handling_signals


@pytest.fixture
def inputs(put, repository, tmp_path):
    """A model, its run, and images with a table, as a map of what each file holds."""
    shutil.copytree(repository / "tests/fixtures/format-1", tmp_path, dirs_exist_ok=True)
    put("disc/1.png", "disc/2.png", "cross/1.png", "cross/2.png", "loose.png")
    Path("t.csv").write_text("path,label\ndata/disc/1.png,disc\ndata/cross/1.png,cross\n")
    Path("link.csv").symlink_to("t.csv")
    shutil.copy("t.csv", "data/notes.txt")
    Path("linked").mkdir()
    put(*(f"{number}.png" for number in range(50)), root=tmp_path / "site")
    for name in ("notes.html", "other.onnx"):
        Path(name).write_text("<!doctype html> Someone's work")
    Path("linked/site").symlink_to("../data")
    return lambda: {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "check data --sheet data/disc/1.png",
        "check data --sheet data/loose.png",
        "check data --sheet data/disc/new.png",
        "check t.csv --sheet data/disc/../cross/1.png",
        "evaluate model.onnx t.csv --mistakes t.csv",
        "evaluate model.onnx link.csv --mistakes t.csv",
        "evaluate model.onnx t.csv --mistakes model.onnx",
        "evaluate model.onnx data --confusion data/disc/1.png",
        "evaluate model.onnx data --confusion c.png --mistakes c.png",
        "evaluate run data --mistakes run/card.json",
        "bound model.onnx --target data --report model.onnx",
        "bound model.onnx --target t.csv --report data/disc/1.png",
        "bound run --target data --report run/weights.safetensors",
        "predict model.onnx data --format csv --out model.onnx",
        "predict model.onnx data --format csv --out data/notes.txt",
        "predict model.onnx data/*/1.png --format csv --out data/disc/1.png",
        "predict model.onnx - --format csv --out data/disc/1.png",
        "predict model.onnx linked --format csv --out linked/site/notes.txt",
        "predict model.onnx data --out t.csv",
        "diagnose run --target data --report model.onnx",
        "diagnose run --target data --report notes.html",
        "label run --target site --out notes.csv",
        "export run --out other.onnx",
        "explore run --out data/loose.png",
    ],
)
def test_no_output_replaces_a_file_of_another_kind(command, cli, inputs):
    before = inputs()
    outcome = cli(*command.split())
    assert outcome.status == 2 and command.split()[-1].removesuffix(".csv") in outcome.err
    assert inputs() == before


@pytest.mark.slow
def test_an_earlier_output_may_be_replaced(cli, inputs):
    for _ in range(2):
        assert cli("evaluate", "model.onnx", "data", "--mistakes", "data/m.csv").status == 0
        assert cli("predict", "model.onnx", "data", "--out", "data/p.jsonl").status == 0
        assert cli("diagnose", "model.onnx", "--target", "site", "--report", "r.html").status == 0
        assert cli("label", "model.onnx", "--target", "site").status == 0
        for kind in ("png", "jpg", "svg", "pdf"):
            assert cli("check", "data", "--sheet", f"sheet.{kind}").status == 0
    protect("model.onnx", "model")
    assert cli("predict", "model.onnx", "data", "--out", "data/m.csv").status == 2


def test_no_picture_joins_the_images_and_none_is_taken_for_one(cli, inputs):
    for sheet in ("data/reports/may/1.png", "data/reports/may/2.png"):
        assert cli("check", "data", "--sheet", sheet).status == 0
    assert cli("check", "data", "--json").json["classes"] == ["cross", "disc"]


@pytest.mark.parametrize("name", ["disc/x.jpg", "t.csv", "t.json", "data_train.txt"])
def test_a_named_pipe_is_never_waited_for(name, put):
    os.mkfifo(put("disc/1.png", "cross/1.png") / name)
    assert check("data").classes == ["cross", "disc"]


def test_a_killed_writers_scratch_is_removed_but_not_a_living_ones(tmp_path):
    Path(".partial-killed").mkdir()
    Path(".partial-killed/model.onnx").touch()
    with scratch_folder(tmp_path) as living:
        (living / "model.onnx").touch()
        remove_partials(tmp_path)
        assert list(tmp_path.iterdir()) == [living]


def test_sigterm_leaves_no_scratch(tmp_path):
    stopping = pytest.raises(SystemExit, match="143")
    with stopping, handling_signals(), replacing(tmp_path / "model.onnx") as partial:
        partial.touch()
        signal.raise_signal(signal.SIGTERM)
    assert not list(tmp_path.iterdir()) and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
