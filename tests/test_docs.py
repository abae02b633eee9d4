"""The manual's examples run as they stand, and its commands at a small size."""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from modekit.core import InputError
from modekit.infer import Predictor
from modekit.train import explore, load_run
from modekit.train.config.compare import changed_settings
from modekit.train.sweep.variants import read_variants

SMALL = "--backbone convnet --size 16 --device cpu --set steps=4 --batch-size 8"
SHRINK = {"train": SMALL, "sweep": f"{SMALL} --targets fog --seeds 1 --workers 2"}
SHRINK |= {"adapt": "--steps 2 --device cpu"}


@pytest.fixture
def blocks(repository):
    """A page's blocks of code in one language that hold some text."""

    def find(page, language, holding=""):
        found = re.findall(rf"```{language}\n(.*?)```", (repository / page).read_text(), re.DOTALL)
        return [block for block in found if holding in block]

    return find


@pytest.fixture
def example(blocks):
    def run(page, holding):
        names = {}
        exec(blocks(page, "python", holding)[0], names)
        return names

    return run


@pytest.fixture
def shell(cli, shapes, fill_in, sweeps_in_process, traced_once):
    """Runs a block's commands on the drawn shapes, and returns what the last one printed."""
    names = {"DATA": shapes, "SITES": shapes, "NEW_SITE": shapes / "fog", "sketch": "fog"}
    names["DATA/sketch"] = shapes / "fog"

    def run(block):
        for line in block.splitlines():
            _, command, *words = shlex.split(line, comments=True)
            done = cli(command, *(names.get(w, w) for w in words), *SHRINK.get(command, "").split())
            assert done.status == 0, (line, done.err)
            if command == "label":
                fill_in()
        return done.out

    return run


def test_the_papers_way(blocks, shell):
    shell(blocks("README.md", "sh", "modekit bound")[0])
    assert Predictor("model.onnx").card.method == "mode-f"
    assert "Theorem 2" in Path("report.html").read_text()


@pytest.mark.slow
def test_the_engineers_way(blocks, shell, monkeypatch):
    monkeypatch.setitem(SHRINK, "train", f"{SMALL} --no-pretrained --sources chalk,paint")
    *commands, serve = blocks("README.md", "sh", "modekit label")[0].splitlines()
    shell("\n".join(commands))
    assert Predictor(serve.split()[2]).card.adapted[0].parent == "best"
    assert Path("labels.html").exists()
    assert len(Path("predictions.csv").read_text().splitlines()) == 161


@pytest.mark.slow
def test_from_five_sites_to_a_sixth(blocks, shell):
    steps = blocks("docs/new-site.md", "sh")
    _, table, *_ = map(shell, steps)
    assert "vs erm" in table and "*" not in table
    assert len(Predictor("model.onnx").card.sources) == 4


@pytest.mark.slow
def test_sweeps_with_variants(blocks, shell):
    main, _, ablation, protocol = blocks("docs/sweeps.md", "sh")
    Path("ablation.toml").write_text(blocks("docs/sweeps.md", "toml", "[variants.")[0])
    shell(main)
    rows = [line.split()[1] for line in shell(ablation).splitlines()[4:]]
    assert rows == ["erm", "mode-f", "ccfp", "erm-swad", "random"]
    assert "Runs: 40," in shell(f"{protocol.strip()} --dry-run")


@pytest.mark.slow
def test_a_method_of_ones_own(blocks, shell):
    code = blocks("docs/methods.md", "python", "class Agree")[0]
    assert len(code.splitlines()) <= 30
    Path("agree.py").write_text(code)
    assert "2 are finished" in shell(blocks("docs/methods.md", "sh", "agree.py")[0])
    last = json.loads((load_run().run / "metrics.jsonl").read_text())
    assert last["gap"] > 0
    assert last["loss"] == pytest.approx(last["risk"] + 2 * last["gap"])


@pytest.mark.slow
def test_a_family_of_ones_own(blocks, shell):
    Path("haze.py").write_text(blocks("docs/mode-x.md", "python")[0])
    for block in blocks("docs/mode-x.md", "sh"):
        assert "explore.png" in shell(block)
    assert json.loads((load_run().run / "metrics.jsonl").read_text())["chosen/haze.py:Haze"] > 0


@pytest.mark.slow
def test_the_examples(repository, shapes, capsys, sweeps_in_process, traced_once):
    small = {"backbone": "convnet", "size": 16, "device": "cpu", "batch_size": 8, "epochs": 1}
    engineer, researcher = (
        runpy.run_path(str(repository / f"examples/{name}.py"))["main"]
        for name in ("engineer", "researcher")
    )
    model = engineer(shapes, "fog", steps=2, **small, **{"model.pretrained": False})
    assert Predictor(model).card.adapted_to == ("fog",)
    researcher(shapes, "fog", seeds=1, **small)
    shown = capsys.readouterr().out
    assert all(part in shown for part in ("Estimated accuracy", "| mixstyle", "mode-x: the"))


def test_plain_onnx_runtime(example, onnx_file, shapes):
    shutil.copy(onnx_file, "model.onnx")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(shapes / "paint/disc/0000.png").resize((900, 600)).save("photo.jpg", exif=exif)
    [expected] = Predictor("model.onnx", device="cpu").predict("photo.jpg")
    names = example("docs/deployment.md", "InferenceSession")
    np.testing.assert_allclose(names["probabilities"], expected.probabilities, atol=1e-6)


@pytest.mark.slow
def test_one_object_in_python(example, shapes, traced_once):
    shutil.copytree(shapes, "modekit-demo/data")
    assert example("docs/python.md", "modekit.fit(")["served"].card.adapted_to == ("fog",)


@pytest.mark.slow
def test_the_chain_from_python(example, shapes):
    shutil.copytree(shapes, "modekit-demo/data")
    names = example("docs/python.md", "Predictor(")
    assert names["diagnosis"].check.accuracy == names["result"].target_accuracy


@pytest.mark.slow
def test_a_mechanism_of_ones_own(example, shapes):
    shutil.copytree(shapes, "modekit-demo/data")
    names = example("docs/python.md", "(StyleMechanism)")
    assert names["diagnosis"].style == "ColourStyle"
    assert load_run(names["result"].run).card.method == "mode-f"
    with pytest.raises(InputError, match="mechanism ColourStyle"):
        explore(names["result"].run)


def test_the_mathematics_on_arrays(example):
    assert example("docs/python.md", "nearest_mixture(")["nearest"].distance < 3


@pytest.fixture
def answers(repository):
    return runpy.run_path(str(repository / "results/answers.py"))


def test_the_published_comparisons_are_what_the_records_give(answers, repository):
    def figures(lines):
        rows = (re.search(r"\| `[^`]+` \| `[^`]+` \| \d+ \| [+-].*", line) for line in lines)
        return {row[0] for row in rows if row}

    published = figures((repository / "docs/results.md").read_text().splitlines())
    assert published and published == figures(answers["lines"]())


def test_the_published_table_of_methods_is_what_the_records_give(repository):
    table = "\n".join(runpy.run_path(str(repository / "results/rivals.py"))["lines"]())

    assert table in (repository / "docs/results.md").read_text()


@pytest.mark.parametrize(
    ("differences", "judged"),
    [
        ([1, 2, 3], ("+2.0", "-0.5 to +4.5", "unclear")),  # t is 4.303 with two degrees of freedom
        ([2, 3, 4], ("+3.0", "+0.5 to +5.5", "**above**")),
        ([-2, -3, -4], ("-3.0", "-5.5 to -0.5", "**below**")),
        ([9], ("+9.0", "", "unclear")),
        ([], ("", "", "not run")),
    ],
)
def test_no_difference_is_claimed_inside_the_spread(answers, differences, judged):
    assert answers["judge"](differences) == judged


def test_each_published_sweep_has_the_settings_of_its_file(repository, monkeypatch):
    monkeypatch.chdir(repository)
    plans = [*Path("results").glob("*/sweep.json"), *Path("results").glob("*/sets/*/sweep.json")]
    assert plans
    for plan in plans:
        file = Path("results", f"{plan.parts[1]}.toml")
        variants = read_variants({}, None, file, {"device": "cpu"}, {}, None, False)[1]
        stored = json.loads(plan.read_text())["variants"]
        for variant in (each for each in variants if each.name in stored):
            changes = changed_settings(stored[variant.name], variant.stored)
            assert [c for c in changes if not c.endswith("auto")] == [], (file, variant.name)
