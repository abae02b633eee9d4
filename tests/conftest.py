import gc
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from onnxscript import ir
from PIL import Image
from safetensors.torch import save_file

from modekit.cli import main
from modekit.core.console import log
from modekit.core.data.shapes import draw_shapes
from modekit.core.stopping import handling_signals
from modekit.export import export
from modekit.train import Batch, Setup, Updater, train
from modekit.train.config.settings import ModelSettings
from modekit.train.engine.method import updater_for
from modekit.train.methods.registry import find_method, resolve
from modekit.train.models import pretrained
from modekit.train.models.backbones import build_backbone
from modekit.train.sweep.worker import attempt

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")

BAN_TORCH = """
import sys
class Ban:
    def find_spec(self, name, *_):
        assert name != "torch"
sys.meta_path.insert(0, Ban())
"""


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that torch has imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MODEKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.chdir(tmp_path_factory.mktemp("session"))
        yield


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _blank_curves(monkeypatch):
    """Drawing the curves takes as long as a test's training. The session's runs have real ones."""
    monkeypatch.setattr("modekit.train.fit.network.save_curves", lambda _, path: path.touch())


@pytest.fixture(scope="session")
def _traces():
    return {}


@pytest.fixture
def traced_once(_traces, monkeypatch):
    """Tracing takes seconds. A network of the same modules reuses a trace, with its own weights."""
    trace = torch.onnx.export

    def export(module, example, **options):
        weights = dict([*module.named_parameters(), *module.named_buffers()])
        shapes = {name: weight.shape for name, weight in weights.items()}
        key = repr((module, shapes, example[0].shape, options["output_names"]))
        if key not in _traces:
            _traces[key] = trace(module, example, optimize=False, **options).model_proto
        program = torch.onnx.ONNXProgram(ir.from_proto(_traces[key]), None)
        program.apply_weights(weights)
        program.optimize()
        return program

    monkeypatch.setattr(torch.onnx, "export", export)


@pytest.fixture
def sweeps_in_process(monkeypatch):
    """A sweep's runs are made in this process, since each new one takes seconds to import torch."""

    def run(tasks, report, *_):
        for task in tasks:
            with monkeypatch.context() as patch:
                for name in ("handlers", "propagate", "level"):
                    patch.setattr(log, name, getattr(log, name))
                failure = attempt(task)
                log.handlers[0].close()
            report(task, failure)

    monkeypatch.setattr("modekit.train.sweep.run.run_locally", run)


@pytest.fixture(scope="session")
def repository():
    return Path(__file__).resolve().parents[1]


@pytest.fixture(scope="session")
def real_data():
    if "MODEKIT_TEST_DATA" not in os.environ:
        pytest.skip("MODEKIT_TEST_DATA does not name a folder with pacs/, digits/ and mnist/")
    return Path(os.environ["MODEKIT_TEST_DATA"])


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Four styles of four shapes, 160 images a style."""
    root = tmp_path_factory.mktemp("shapes")
    draw_shapes(root, each=40)
    return root


@pytest.fixture(scope="session")
def few_shapes(tmp_path_factory):
    root = tmp_path_factory.mktemp("few")
    draw_shapes(root, each=5)
    return root


@pytest.fixture(scope="session")
def good_run(shapes, tmp_path_factory):
    """An ERM run that has learned the shapes. It never saw fog."""
    recipe = {"backbone": "convnet", "steps": 160, "batch_size": 16, "lr": 3e-3, "device": "cpu"}
    out, more = tmp_path_factory.mktemp("good"), {"data.validation": 0.3, "evaluate_every": 80}
    return train(shapes, target="fog", method="erm", out=out, settings=more, **recipe)


@pytest.fixture(scope="session")
def mode_run(shapes, tmp_path_factory):
    recipe = {"backbone": "convnet", "size": 16, "steps": 30, "batch_size": 16, "device": "cpu"}
    out = tmp_path_factory.mktemp("mode")
    return train(shapes, target="fog", method="mode-f", out=out, **recipe)


@pytest.fixture(scope="session")
def onnx_file(good_run):
    return export(good_run.run).path


@pytest.fixture
def quick(few_shapes):
    """A run of a few steps, with any arguments changed."""

    def run(data=few_shapes, **changes):
        recipe = {"backbone": "convnet", "size": 16, "steps": 3, "batch_size": 8, "device": "cpu"}
        return train(data, **recipe | changes)

    return run


@pytest.fixture
def interrupt_at(monkeypatch):
    """Sends a real signal during a step of the next training, under a command's handlers."""

    def arm(step, number=signal.SIGINT):
        left, original = [step], Updater.scale_rates

        def counted(self, factor):
            left[0] -= 1
            if left[0] == 0:
                signal.raise_signal(number)
            original(self, factor)

        monkeypatch.setattr(Updater, "scale_rates", counted)

    with handling_signals():
        yield arm


@pytest.fixture
def build():
    """A method with random weights, its optimisers, and a batch of 3 domains and 4 classes."""

    def make(method, backbone="convnet", size=32, images=12, domains=3, **settings):
        torch.manual_seed(0)
        chosen = resolve({"method": method, "backbone": backbone, **settings})
        built = find_method(method)(Setup(chosen, (size, size), 4, domains, False, rows=images))
        numbers = torch.arange(images)
        pixels = torch.rand(images, 3, size, size) * torch.rand(images, 3, 1, 1)

        def draw(rows):
            chosen = pixels.to(rows.device, non_blocking=True)[rows]
            return Batch(chosen, rows % 4, rows % domains, rows=rows, draw=draw)

        return built, updater_for(built, chosen), draw(numbers)

    return make


@pytest.fixture
def put(tmp_path):
    """Writes a different picture to each of some paths, and returns the folder that has them."""
    generator = np.random.default_rng(0)

    def write(*names, root=tmp_path / "data"):
        for name in names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(generator.integers(0, 256, (8, 8, 3), np.uint8)).save(
                root / name, "PNG"
            )
        return root

    return write


@pytest.fixture
def browser(tmp_path):
    """Opens a file in Chromium, and returns the page as it stands once its scripts have run."""
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        pytest.skip("no Chromium on PATH")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom"
    flags += " --disable-background-networking --disable-component-update"
    flags += " --allow-file-access-from-files --virtual-time-budget=10000"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)

    def show(file):
        command = [program, *flags.split(), f"--user-data-dir={tmp_path}/profile"]
        command.append(Path(file).absolute().as_uri())
        return subprocess.check_output(command, text=True, timeout=120)

    return show


@pytest.fixture
def fill_in():
    """Labels a file of `modekit label` by its images' folders, all or only some of its rows."""

    def fill(file="labels.csv", rows=None):
        header, *lines = Path(file).read_text().splitlines()
        for row in range(len(lines)) if rows is None else rows:
            lines[row] += Path(lines[row]).parent.name
        Path(file).write_text("\n".join([header, *lines, ""]))
        return file

    return fill


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """The command line, in this process."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def process():
    """The command line, in a process of its own. Without `torch`, importing it is an error."""

    def start(*arguments, torch=True):
        script = ("" if torch else BAN_TORCH) + "from modekit.cli import main; main()"
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-c", script, *map(str, arguments)]
        return subprocess.Popen(command, text=True, **pipes)

    return start


TINY_VIT = {"patch_size": 8, "embed_dim": 64, "depth": 1, "num_heads": 1}


def describe(folder, architecture, **config):
    config |= {"input_size": [3, 16, 16], "fixed_input_size": True, "license": "mit"}
    document = {"architecture": architecture, "model_args": TINY_VIT, "pretrained_cfg": config}
    (folder / "config.json").write_text(json.dumps(document))
    return f"local-dir:{folder}"


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    """A random CLIP with both towers, and the name under which timm finds it."""
    import open_clip

    folder = tmp_path_factory.mktemp("clip")
    torch.manual_seed(0)
    vision = {"image_size": 16, "patch_size": 8, "width": 64, "layers": 1}
    text = {"width": 64, "heads": 1, "layers": 1}
    model = open_clip.CLIP(32, vision, text, quick_gelu=True).eval()
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    notes = ["natively QuickGELU, use quickgelu model variant for original results"]
    more = {"notes": notes, "num_classes": 32, "classifier": "head"}
    return model, describe(folder, "vit_base_patch32_clip_224", **more)


@pytest.fixture(scope="session")
def tiny_dinov2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dinov2")
    name = describe(folder, "vit_small_patch14_dinov2", mean=[0.5] * 3, num_classes=0)
    torch.manual_seed(0)
    network = build_backbone(name, (16, 16), ModelSettings(pretrained=False)).network
    torch.nn.init.ones_(network.blocks[0].ls1.gamma)
    save_file(network.state_dict(), folder / "model.safetensors")
    return name


@pytest.fixture
def tiny_short_names(tiny_clip, tiny_dinov2, monkeypatch):
    monkeypatch.setitem(pretrained.SHORT_NAMES, "clip", tiny_clip[1])
    monkeypatch.setitem(pretrained.SHORT_NAMES, "dinov2", tiny_dinov2)
    monkeypatch.setattr("modekit.train.models.backbones._LARGEST_SIDE", 16)
