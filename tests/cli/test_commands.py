import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from modekit.cli.bound import describe_mixture
from modekit.core.data.shapes import draw_shape

pytestmark = pytest.mark.usefixtures("traced_once")

TINY = ["--backbone", "convnet", "--size", 16, "--steps", 4]


@pytest.mark.slow
def test_the_chain_with_its_json_keys(cli, shapes):
    cli("train", shapes, "--target", "fog", "--method", "erm", *TINY)
    trained = cli("train", shapes, "--target", "fog", *TINY, "--json").json
    assert trained.keys() >= {
        *("run", "validation_accuracy", "target_accuracy", "final_loss", "seconds_per_step"),
        *("resumed_from_step", "clean_loss", "explored_loss"),
    }
    exported = cli("export", "--json")
    assert f"last finished run, {trained['run']}" in exported.err
    assert exported.json.keys() >= {"path", "bytes", "max_probability_difference"}
    model = exported.json["path"]
    predicted = cli("predict", model, shapes / "fog", "--json").json
    assert predicted["predictions"][0].keys() == {"path", "label", "confidence"}
    for scored in (model, trained["run"]):
        result = cli("evaluate", scored, shapes / "fog", "--json").json
        assert (result["accuracy"], result["images"]) == (trained["target_accuracy"], 160)
        assert result["per_class"]["disc"]["images"] == 40
    assert "Balanced accuracy" in cli("evaluate", model, shapes).out

    bound = cli("bound", "--target", "fog", "--json").json
    assert bound["sources"]["paint"].keys() >= {"distance", "floor", "weight"}
    assert bound["explored"].keys() >= {"distance", "min_distance"}
    assert bound["terms"].keys() == {"source", "exploration", "epsilon"}
    assert None not in [bound[key] for key in ("lipschitz", "risk", "bound", "vacuous", "verdict")]
    from_file = cli("bound", model, "--target", shapes / "fog", "--json").json
    assert from_file.keys() == bound.keys() and from_file["bound"] is None
    methods = {method["name"]: method for method in cli("methods", "--json").json["methods"]}
    assert methods["mode-f"]["options"]["search"] == "fast" and methods["erm"]["paper"]
    assert "step_size" in cli("methods", "MODE-F").out
    assert [line.split()[0] for line in cli("methods").out.splitlines()[:5]] == [
        *("baseline", "erm", "probe", "mode", "mode-f")
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train nowhere", "nowhere does not exist"),
        ("train empty", "holds no images"),
        ("train DATA --target fgo", "Did you mean 'fog'? Choose from: chalk, fog, paint, stripes"),
        ("train DATA --target fog --sources fog", "cannot be among"),
        ("train DATA/fog/disc", "none in a class folder"),
        ("train DATA --method mode", "mode-a, mode-f, mode-x"),
        ("train DATA --set betta=1", "Did you mean 'beta'"),
        ("train DATA --set beta", "KEY=VALUE"),
        ("train DATA --backbone resnet81", "resnet18"),
        ("train DATA --backbone convnet --size 8", "another --size"),
        ("train DATA --weights none.pth", "none.pth does not exist"),
        ("train DATA --config none.toml", "Cannot read none.toml"),
        ("train DATA --device cuda:99", "--device cpu"),
        ("train DATA --epoch 3", "--epochs"),
        ("methods fisher", "Did you mean 'fishr'"),
        ("export", "No run was finished"),
        ("export empty", "empty is not a run"),
        ("export RUN --out model.pt", "must end in .onnx"),
        ("export RUN --tolerance 5", "fraction"),
        ("predict RUN DATA", "is a folder"),
        ("predict none.onnx DATA", "none.onnx does not exist"),
        ("predict RUN/run.json DATA", "cannot load"),
        ("predict MODEL empty", "holds no images"),
        ("predict MODEL DATA --out p.xlsx", ".csv or .jsonl"),
        ("evaluate MODEL nowhere", "nowhere does not exist"),
        ("bound RUN --target fgo", "Choose from: chalk, fog, paint, stripes"),
        ("bound MODEL --target fog", "fog does not exist"),
        ("bound MODEL", "--target"),
        ("check DATA --sheet sheet.txt", "must end in"),
    ],
)
def test_bad_input_names_its_cause(command, cause, cli, few_shapes, good_run, onnx_file, tmp_path):
    Path("empty").mkdir()
    for name, path in {"DATA": few_shapes, "RUN": good_run.run, "MODEL": onnx_file}.items():
        command = command.replace(name, str(path))
    outcome = cli(*command.split())
    assert (outcome.status, outcome.out) == (2, "") and cause in outcome.err
    assert [path.name for path in tmp_path.iterdir()] == ["empty"]


def test_help_imports_nothing_heavy():
    script = "import sys, modekit.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "torch", "onnxruntime", "pydantic"} & set(loaded)


@pytest.mark.slow
def test_an_engineers_data_from_check_to_bound(cli):
    """Five sites, wide frames, bursts of three, nine in ten of one class, a spreadsheet's table."""
    random, lines = np.random.default_rng(0), ["Line cameras;;;", "Path;Label;Domain;Group"]
    for site, style in zip("ABCDE", ["chalk", "paint", "stripes", "paint", "fog"], strict=True):
        Path(f"plant/{site}").mkdir(parents=True)
        for burst in range(100):
            shape, label = ("cross", "cracked") if burst % 10 == 0 else ("disc", "good")
            image = draw_shape(shape, style, random).resize((160, 90))
            for frame in range(3):
                image.rotate(frame).save(f"plant/{site}/{burst}-{frame}.jpg")
                lines.append(f"{site}\\{burst}-{frame}.jpg;{label};{site};{site}{burst}")
    Path("plant/labels.csv").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    Path("plant/A/1-1.jpg").write_bytes(b"")

    checked = cli("check", "plant/labels.csv", "--json").json
    assert checked["domains"] == dict.fromkeys("ABCDE", 300)
    assert [(p["kind"], p["path"]) for p in checked["problems"]] == [
        ("unreadable", "plant/A/1-1.jpg"),
        ("near-copy", "plant/A/0-1.jpg"),
    ]
    options = "--target E --backbone convnet --size 32x48 --fit pad --steps 150 --batch-size 16"
    options += " --lr 3e-3 --set data.balance=classes --select-by balanced-accuracy --out run"
    assert cli("train", "plant/labels.csv", *options.split()).status == 0
    split = json.loads(Path("run/split.json").read_text())
    sides = {(f.split("-")[0], row in split["validation"]) for row, f in enumerate(split["files"])}
    assert len(sides) == 400

    model = cli("export", "run", "--json").json["path"]
    scored = cli("evaluate", model, "plant/labels.csv", "--json").json
    assert scored["per_class"]["cracked"]["recall"] > 0.7 and scored["per_domain"]["B"] > 0.9
    assert cli("predict", model, "plant/E", "--out", "E.csv").status == 0
    assert len(list(csv.DictReader(Path("E.csv").read_text().splitlines()))) == 300
    assert cli("bound", "run", "--target", "E", "--fail-on", "shifted").status == 3
    assert cli("bound", model, "--target", "plant/B", "--json").json["verdict"] == "near"


def test_a_mixture_names_each_source_once():
    slots = ("own", "chalk", "paint", "chalk", "paint")
    described = describe_mixture((0.001, 0.5, 0.2, 0.299, 0), slots)
    assert described == "0.80 chalk (2 images) + 0.20 paint"


@pytest.mark.slow
def test_flags_that_an_onnx_file_cannot_use_are_named(cli, onnx_file, shapes):
    command = ["bound", onnx_file, "--target", shapes / "fog"]
    warned = cli(*command, "--samples", 20, "--data", shapes, "--b0", 1, "--seed", 1).err
    assert "--data, --samples, --b0\n" in warned and "Ignored" not in cli(*command).err


def test_a_later_length_replaces_an_earlier_one(cli, few_shapes):
    command = ["train", few_shapes, *TINY, "--batch-size", 32, "--method", "erm", "--json"]
    assert cli(*command, "--set", "epochs=1").json["steps"] == 2
    assert "not both" in cli(*command, "--epochs", 1).err
