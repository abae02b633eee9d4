"""Two real processes under torchrun, on loopback."""

import json
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from modekit.train import train
from modekit.train.methods.registry import METHODS

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs lo")]

SMALL = {"backbone": "convnet", "size": 16, "steps": 4, "batch_size": 12, "device": "cpu"}
SMALL |= {"optimizer.name": "sgd", "lr": 0.3, "select_by": "last", "target": "fog"}
SMALL |= {"augment.hue": 0.2, "augment.grey": 0.2, "precision": "fp32"}
EXTRA = {"mode-a": {"decoder_steps": 2, "model.pretrained": False}, "ddaig": {"width": 4}}
EXTRA |= {"groupdro": {"weight_step": 1}, "irm": {"penalty_from": 2, "penalty_weight": 5}}
EXTRA |= {"vrex": {"penalty_from": 0}, "coral": {"penalty_weight": 1000}, "dsu": {"swad": True}}
EXTRA |= {"fishr": {"penalty_from": 2, "penalty_weight": 1}, "epi-fcr": {"episodes_from": 1}}
EXTRA |= {"arm": {"context_width": 4}, "er": {"head_dropout": 0}, "mldg": {"lr": 0.03}}
EXTRA |= {"masf": {"lr": 0.03}, "l2a-ot": {"width": 4, "lr": 0.03}, "cicf": {"samples": 6}}
# The others draw at random for each image, or take statistics of a process's own images.
AS_ONE = ["erm", "groupdro", "irm", "vrex", "coral", "dann", "rsc", "crossgrad", "ddaig"]
AS_ONE += ["mmd", "cdann", "fishr", "mtl", "er", "epi-fcr"]

EVERY_METHOD = """
import json, os, sys
import torch
from safetensors.torch import save_file
from modekit.train import train
from modekit.train.engine.loop import Loop

torch.distributed.init_process_group("gloo")
original = Loop.train

def train_and_show(self):
    progress = original(self)
    state = {key: value.contiguous() for key, value in self._method.state_dict().items()}
    save_file(state, f"{self._run.path}.{os.environ['RANK']}")
    return progress

Loop.train = train_and_show
sys.modules["modekit.train.fit.network"].save_curves = lambda _, path: path.touch()
for name, settings in json.loads(sys.argv[2]).items():
    train(sys.argv[1], out=name, settings=settings)
torch.distributed.destroy_process_group()
"""
STOPPING = """
import os, signal
from pathlib import Path
from modekit.train.methods.mode.mode_f import ModeF

class Stopping(ModeF):
    def loss(self, batch):
        if batch.step == 2 and os.environ["RANK"] == "1" and Path("stop").exists():
            Path("stop").unlink()
            signal.raise_signal(signal.SIGTERM)
        return super().loss(batch)
"""


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {port}".split()
    command = [sys.executable, *launcher, *map(str, arguments)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)


def test_every_method_ends_with_equal_weights(few_shapes):
    cases = {name: SMALL | {"method": name} | EXTRA.get(name, {}) for name in METHODS}
    del cases["probe"]
    Path("every.py").write_text(EVERY_METHOD)
    done = torchrun("--nproc-per-node", 2, "every.py", few_shapes, json.dumps(cases))
    assert done.returncode == 0, done.stderr
    for name in cases:
        assert Path(f"{name}.0").read_bytes() == Path(f"{name}.1").read_bytes(), name
    for name in AS_ONE:
        alone = train(few_shapes, settings=cases[name], out=f"{name}-alone")
        expected = load_file(alone.run / "weights.safetensors")
        torch.testing.assert_close(
            load_file(f"{name}/weights.safetensors"), expected, atol=2e-4, rtol=0, msg=name
        )
        shared = json.loads(Path(name, "result.json").read_text())
        assert shared["final_loss"] == pytest.approx(alone.final_loss, abs=1e-4), name


def test_one_process_speaks_and_a_signal_to_any_stops_all(few_shapes):
    Path("own.py").write_text(STOPPING)
    options = "--backbone test_resnet --no-pretrained --size 32 --steps 5 --batch-size 8 --json"
    command = ["--nproc-per-node", 2, "-m", "modekit.cli", "train", few_shapes, *options.split()]
    command += ["--device", "cpu", "--method", "own.py:Stopping"]
    whole = torchrun(*command, "--out", "whole")
    assert json.loads(whole.stdout)["steps"] == 5 and whole.stderr.count("Sources: ") == 1

    Path("stop").touch()
    stopped = torchrun(*command, "--out", "broken").stderr
    advice = stopped.split("Stopped at step 3 of 5, and saved. To go on: torchrun ")[1]
    resumed = torchrun(*shlex.split(advice.splitlines()[0]), "--json")
    assert json.loads(resumed.stdout)["resumed_from_step"] == 3
    assert len({Path(run, "weights.safetensors").read_bytes() for run in ("whole", "broken")}) == 1
