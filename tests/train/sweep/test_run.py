"""Real sweeps, in real processes."""

import json
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from modekit.core import InputError
from modekit.train import train
from modekit.train.sweep import sweep, table

pytestmark = pytest.mark.slow

SMALL = {"backbone": "convnet", "size": 16, "batch_size": 8, "device": "cpu", "evaluate_every": 4}
SMALL |= {"steps": 12, "lr": 0.01}
TROUBLED = """
import os, signal
from pathlib import Path
from torch.nn import functional as F
from modekit.train import Method

class Troubled(Method):
    def loss(self, batch):
        if batch.step == 6 and Path("trouble").exists():
            try:  # of two workers, one takes it
                taken = Path("trouble").replace("taken")
            except FileNotFoundError:
                pass
            else:
                exec(taken.read_text())
        return {"loss": F.cross_entropy(self.classifier(batch.images), batch.labels)}
"""
KILL = "os.kill(os.getpid(), signal.SIGKILL)"


def scores(folder, **options):
    """Without the times."""
    return [replace(row, cost=None, minutes=None) for row in table(folder, **options).rows]


def resumed_from(folder):
    results = sorted(Path(folder).glob("runs/*/result.json"))
    return [json.loads(path.read_text())["resumed_from_step"] for path in results]


@pytest.fixture
def troubled(shapes):
    Path("own.py").write_text(TROUBLED)

    def run(out, trouble=None, **more):
        if trouble:
            Path("trouble").write_text(trouble)
        more = {"methods": "own.py:Troubled", "settings": SMALL, "seeds": 2} | more
        return sweep(shapes, out=out, targets="fog", cpus=1, **more)

    return run


def test_failures_stop_nothing_and_the_same_command_goes_on(troubled):
    result = troubled("out", KILL)
    [failure] = result.failures
    assert (result.runs, result.finished) == (2, 1) and "signal 9" in failure.message
    assert "Step 4 of 12" in failure.log.read_text() and not table("out").rows[0].mean.complete

    [failure] = troubled("out", "1 / 0").failures
    assert "ZeroDivisionError" in failure.message and "Traceback" in failure.log.read_text()
    assert troubled("out").finished == 2 and resumed_from("out") == [4, 0]
    assert not list(Path("out").rglob("state.safetensors"))

    with pytest.raises(InputError, match="steps was 12, and is now 13"):
        troubled("out", settings=SMALL | {"steps": 13})
    Path("own.py").write_text(TROUBLED + "# edited")
    with pytest.raises(InputError, match="the file of own.py:Troubled was"):
        troubled("out")


def test_a_signal_saves_the_runs_in_progress(troubled, process, shapes):
    Path("trouble").write_text("os.kill(os.getppid(), signal.SIGTERM); __import__('time').sleep(2)")
    options = [f"--set={key}={value}" for key, value in SMALL.items()]
    command = ["sweep", shapes, "--methods=own.py:Troubled", "--target=fog", "--out=out", *options]
    stopped = process(*command)
    assert "repeat the command" in stopped.communicate()[1] and stopped.returncode == 1
    [log] = Path("out/logs").iterdir()
    assert "Stopped at step 7 of 12, and saved" in log.read_text()


def test_all_three_rules_on_a_real_sweep(shapes, cli, sweeps_in_process):
    settings = SMALL | {"sources": "paint,chalk", "select_by": "mean-domain"}
    options = [f"--set={key}={value}" for key, value in settings.items()]
    more = "--methods erm --targets fog --seeds 1 --leave-one-out --workers 2 --out out --json"
    assert cli("sweep", shapes, *options, *more.split()).json["finished"] == 3
    record = json.loads(Path("out/records/erm_fog_seed0_draw0.json").read_text())
    points = {point["step"]: point for point in record["checkpoints"]}
    assert list(points) == [4, 8, 12]
    kept = points[record["kept_step"]]
    assert 0.8 * kept["reported"] + 0.2 * kept["oracle"] == pytest.approx(record["target_accuracy"])
    for rule, steps in [
        ("validation", [kept["step"]]),
        ("oracle", [12]),
        ("leave-one-out", points),
    ]:
        [chosen] = table("out", select=rule).rows[0].chosen
        assert chosen.step in steps and chosen.accuracy == points[chosen.step]["reported"]

    # Scoring the target all along has changed nothing in the run.
    alone = train(shapes, target="fog", method="erm", settings=settings)
    assert alone.kept_step == record["kept_step"]
    assert alone.target_accuracy == pytest.approx(record["target_accuracy"], abs=0.02)


@pytest.fixture
def ray_address(tmp_path_factory, monkeypatch):
    """A Ray head on loopback that reports nothing."""
    pytest.importorskip("ray")
    home = tmp_path_factory.mktemp("home")
    # Without this file Ray asks the clouds' metadata services where it runs, reporting or not.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system: loopback alone
    script = (
        "import pathlib, ray, sys\n"
        "head = ray.init('local', num_cpus=2, num_gpus=0, include_dashboard=False,"
        " object_store_memory=10**8)\n"
        "pathlib.Path('address').write_text(head['gcs_address'])\n"
        "sys.stdin.read()"
    )
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, cwd=home, stdin=subprocess.PIPE) as head:
        while not (home / "address").exists() or not (home / "address").read_text():
            assert head.poll() is None
            time.sleep(0.2)
        yield (home / "address").read_text()


def test_ray_gives_the_local_table_though_a_worker_is_killed(
    troubled, ray_address, process, shapes
):
    assert ray_address.startswith("127.0.0.1:")
    assert troubled("local", workers=2).finished == 2
    Path("trouble").write_text(KILL)
    options = [f"--set={key}={value}" for key, value in SMALL.items()]
    more = f"--methods own.py:Troubled --targets fog --seeds 2 --out ray --ray {ray_address} --json"
    out, errors = process("sweep", shapes, *options, *more.split()).communicate()
    assert json.loads(out)["finished"] == 2, errors
    assert 4 in resumed_from("ray") and scores("ray") == scores("local")
    for weights in Path("local").rglob("weights.safetensors"):
        assert weights.read_bytes() == Path("ray", *weights.parts[1:]).read_bytes()
