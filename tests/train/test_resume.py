import json
import multiprocessing
import random
import shlex
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
from filelock import FileLock

from modekit.core import InputError, ModekitError
from modekit.train import train

COMMON = {"model.pretrained": False, "model.dropout": 0.2, "evaluate_every": 2}
CASES = [
    {},
    {"method": "erm", "swad": True, "evaluate_every": 1},
    {"search": "exact", "search_steps": 2, "optimizer.name": "sgd", "data.balance": "both"},
    {"providers_from": "fixed", "domain_weights": "learned", "share": 0.5},
]
LOGGED = """
import sys
from modekit.cli import main
sys.stdout, sys.stderr = open("output", "w", 1), open("notes", "w", 1)
main(arguments)
"""


def same(name, first="whole", second="broken"):
    return Path(first, name).read_bytes() == Path(second, name).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_resuming_reaches_the_same_bits(case, quick, few_shapes, interrupt_at):
    recipe = {"backbone": "test_resnet", "size": 32, "steps": 6, "select_by": "last"}
    whole = quick(out="whole", settings=COMMON | case, **recipe)
    interrupt_at(3)
    with pytest.raises(ModekitError, match="step 3 of 6.*--out broken --resume"):
        quick(out="broken", settings=COMMON | case, **recipe)
    resumed = train(few_shapes, out="broken", resume=True)
    assert same("weights.safetensors") and same("card.json")
    assert (resumed.resumed_from_step, whole.resumed_from_step) == (3, 0)
    assert (resumed.final_loss, resumed.explored_loss) == (whole.final_loss, whole.explored_loss)
    assert train(few_shapes, out="broken", resume=True).resumed_from_step == 6


def test_sigterm_saves_and_prints_a_command_that_works(cli, few_shapes, interrupt_at):
    interrupt_at(2, signal.SIGTERM)
    data = shutil.copytree(few_shapes, "my $data")
    stopped = cli("train", data, "--backbone", "convnet", "--size", 16, "--steps", 4)
    assert stopped.status == 1
    assert "has not finished" in cli("export").err
    command = shlex.split(stopped.err.split("To go on: ")[1])
    assert cli(*command[1:], "--json").json["resumed_from_step"] == 2


def test_other_settings_or_data_are_refused(quick, few_shapes, interrupt_at, put):
    data = Path(shutil.copytree(few_shapes, "data"))
    interrupt_at(1)
    with pytest.raises(ModekitError):
        quick(data)
    with pytest.raises(InputError, match="optimizer.lr was 0.001, and is now 0.5"):
        quick(data, resume=True, lr=0.5)
    with pytest.raises(InputError, match="method was mode-x, and is now erm"):
        quick(data, resume=True, method="erm")
    put("fog/disc/0000.png", "fog/disc/extra.png")
    with pytest.raises(
        InputError, match=r"1 new \(fog/disc/extra.png\), 1 changed \(fog/disc/0000"
    ):
        quick(data, resume=True)
    [run] = Path("runs").iterdir()
    assert quick(few_shapes, out=run, resume=True).resumed_from_step == 1  # moved, but the same


def test_two_processes_cannot_write_one_run(quick):
    Path("run").mkdir()
    with FileLock("run/.lock"), pytest.raises(InputError, match="Another process"):
        quick(out="run")


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint(quick, interrupt_at):
    resource = pytest.importorskip("resource")
    interrupt_at(1)
    with pytest.raises(ModekitError):
        quick(out="broken")
    before, limits = (
        Path("broken/state.safetensors").read_bytes(),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(ModekitError, match="Cannot write broken/state.safetensors"):
            quick(out="broken", resume=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Path("broken/state.safetensors").read_bytes() == before
    quick(out="broken", resume=True)
    quick(out="whole")
    assert same("weights.safetensors")


def test_a_kill_while_tensors_are_written_leaves_nothing_after_resuming(quick, monkeypatch):
    def killed(tensors, path, metadata):
        path.with_name(".tmpAbc123").write_bytes(b"half")  # as safetensors does
        shutil.copytree("doomed", "broken")
        raise ModekitError("killed")

    with monkeypatch.context() as patch, pytest.raises(ModekitError, match="killed"):
        patch.setattr("modekit.train.engine.state.save_file", killed)
        quick(out="doomed")
    assert list(Path("broken").rglob(".tmp*"))
    quick(out="broken", resume=True)
    assert [path.name for path in Path("broken").rglob(".*")] == [".lock"]


def test_weights_are_as_readable_as_any_new_file(quick):
    quick(out="run")
    Path("plain").touch()
    assert Path("run/weights.safetensors").stat().st_mode == Path("plain").stat().st_mode


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_real_processes_killed_at_random_moments(few_shapes):
    server = multiprocessing.get_context("forkserver")  # which imports torch once for all
    server.set_forkserver_preload(["modekit.train"])
    options = "--backbone test_resnet --no-pretrained --size 32 --steps 60 --batch-size 8"
    command = ["train", str(few_shapes), *options.split(), "--device=cpu", "--set=evaluate_every=2"]

    def start(*more):
        Path("notes").write_text("")
        running = server.Process(target=exec, args=(LOGGED, {"arguments": [*command, *more]}))
        running.start()
        return running

    def printed(cue):
        return any(line.startswith(cue) for line in Path("notes").read_text().splitlines())

    start("--out", "whole").join()
    chance = random.Random(0)
    for cue in ("Run:", "Step", "Step", "Step 60 "):
        running = start("--out", "broken", "--resume")
        while running.is_alive() and not printed(cue):
            time.sleep(0.01)
        assert printed(cue)
        time.sleep(chance.uniform(0, 0.15))
        running.kill()
        running.join()
    start("--out", "broken", "--resume", "--json").join()
    result = json.loads(Path("output").read_text())
    assert result["resumed_from_step"] >= 56
    assert same("weights.safetensors") and same("card.json")
    assert {p.name for p in Path("broken").iterdir()} == {p.name for p in Path("whole").iterdir()}


def test_tensorboard_has_each_step_once(quick, interrupt_at):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    interrupt_at(2)
    with pytest.raises(ModekitError):
        quick(out="run", steps=4, settings={"tensorboard": True})
    result = quick(out="run", steps=4, resume=True)
    logs = events.EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in logs.Scalars("loss")] == [1, 2, 3, 4]
    assert logs.Scalars("loss")[-1].value == pytest.approx(result.final_loss)
    assert logs.Scalars("validation_accuracy")[-1].value == pytest.approx(
        result.validation_accuracy
    )
