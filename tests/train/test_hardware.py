"""What goes wrong on machines with GPUs, without one."""

import platform
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_limits

from modekit.core import InputError
from modekit.core.console import command_line, log
from modekit.train.data.batches import Batches
from modekit.train.data.examples import Examples, Loader
from modekit.train.engine.loop import Loop
from modekit.train.hardware import cpu, devices, distributed
from modekit.train.hardware.cpu import OneDnnLinear
from modekit.train.methods.registry import resolve
from modekit.train.sweep import cluster

OLD_DRIVER = """
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = 11020; return 0; }
int nvmlInit(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return 0; }
"""
EVERY_COMMAND = """
import sys, torch
from modekit.cli import main
assert torch.cuda.device_count() == 1 and not torch.cuda.is_available()
small = "--backbone convnet --size 16 --set steps=2 --batch-size 8"
for line in [
    f"train DATA --target fog --out a --device cpu {small}",
    f"train DATA --target fog --out b {small}",
    "explore a",
    "bound a --samples 10",
    f"sweep DATA --methods erm --targets fog --seeds 1 --out s --dry-run {small}",
    f"train DATA --device cuda {small}",
]:
    try:
        main([sys.argv[1] if word == "DATA" else word for word in line.split()])
    except SystemExit as stop:
        print("status", stop.code)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not torch.version.cuda, reason="needs a CUDA build")
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_driver_that_is_too_old(shapes, tmp_path, monkeypatch):
    for library in ("libcuda.so.1", "libnvidia-ml.so.1"):
        compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
        subprocess.run(compiler, input=OLD_DRIVER, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    command = [sys.executable, "-c", EVERY_COMMAND, shapes]
    done = subprocess.run(command, capture_output=True, text=True)
    statuses = [line[7:] for line in done.stdout.splitlines() if line.startswith("status ")]
    assert statuses == list("000002"), done.stderr
    assert "Running on the CPU, as the GPU cannot be used" in done.stderr
    assert "Cannot run on cuda. The NVIDIA driver on your system is too old" in done.stderr


def test_a_card_without_kernels_is_passed_over(monkeypatch):
    def convolve(device):
        if not device.index:
            raise RuntimeError("CUDA error: no kernel image is available\nFor debugging ...")

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a new card")
    monkeypatch.setattr(devices, "_convolve", convolve)
    assert devices.choose_device("auto").type == "cpu"
    assert devices.choose_device("cuda:1") == torch.device("cuda:1")
    with pytest.raises(InputError, match="no kernel image is available. This torch is built for"):
        devices.choose_device("cuda")
    assert [finding.works for finding in devices.torch_findings()] == [True, False, True]


def test_a_mac_trains_on_its_gpu_or_says_why_not(monkeypatch, caplog):
    def lacking(_):
        raise NotImplementedError("The operator 'x' is not implemented for MPS. Vote for it.")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(log, "propagate", True)
    with pytest.raises(InputError, match="finds no Apple GPU"):
        devices.choose_device(resolve({"device": "mps"}).device)
    devices._try_rare_operations(torch.device("cpu"))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(devices, "_try_rare_operations", lambda _: None)
    assert devices.choose_device("auto").type == "mps"
    assert not devices.uses_bfloat16("auto", torch.device("mps"))
    monkeypatch.setattr(devices, "_try_rare_operations", lacking)
    assert devices.choose_device("auto").type == "cpu"
    assert "not implemented for MPS. Set PYTORCH_ENABLE_MPS_FALLBACK" in caplog.text
    monkeypatch.setattr(devices, "sys", SimpleNamespace(platform="darwin"))
    _, found = devices.torch_findings()
    assert found.name == "training on mps" and found.broken and "CUDA" not in found.detail


def test_a_gpu_beside_a_torch_without_cuda_is_mentioned(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(log, "propagate", True)
    for program in (None, "nvidia-smi"):
        monkeypatch.setattr(shutil, "which", {"nvidia-smi": program}.get)
        assert devices.choose_device("auto").type == "cpu"
        assert ("built without CUDA" in caplog.text) == bool(program)


@pytest.mark.parametrize(("own_choice", "threads"), [({}, 1), ({"OMP_NUM_THREADS": "3"}, 3)])
def test_training_keeps_to_a_containers_quota(own_choice, threads, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for name, value in ({"LOKY_MAX_CPU_COUNT": "1"} | own_choice).items():  # as a quota would
        monkeypatch.setenv(name, value)
    before = torch.get_num_threads()
    with threadpool_limits():
        torch.set_num_threads(3)
        devices.choose_device("cpu")
        found = torch.get_num_threads()
    torch.set_num_threads(before)
    assert found == threads


@pytest.mark.parametrize("deterministic", [False, True])
def test_training_keeps_the_callers_cudnn_settings(deterministic, quick, monkeypatch):
    cudnn, seen, step = torch.backends.cudnn, set(), Loop._step

    def watched(loop):
        seen.add((cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32, cudnn.enabled))
        return step(loop)

    monkeypatch.setattr(Loop, "_step", watched)
    with cudnn.flags(enabled=False, deterministic=deterministic, allow_tf32=False):
        quick(method="erm", steps=1)
        assert not cudnn.benchmark
    assert seen == {(not deterministic, deterministic, False, False)}


@pytest.mark.parametrize(("nccl", "backend"), [(True, "cpu:gloo,cuda:nccl"), (False, "gloo")])
def test_torchrun_gives_each_process_its_own_gpu(nccl, backend, monkeypatch):
    backends = []
    monkeypatch.setattr(distributed, "launched", lambda: True)
    monkeypatch.setattr(distributed, "is_main_process", lambda: True)
    monkeypatch.setattr(distributed, "all_gather", lambda own: [own, (*own[:-1], 0)])
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: nccl)
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda b, **_: backends.append(b))
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: None)
    with distributed.joined(torch.device("cuda:1")):
        assert backends == [backend]
    with pytest.raises(InputError, match="on one GPU"), distributed.joined(torch.device("cuda:0")):
        pass


@pytest.mark.parametrize(("gpus", "visible"), [(0, "-1"), (1, "0,1")])
def test_a_ray_task_sees_no_gpu_unless_it_asked_for_one(gpus, visible, monkeypatch):
    ray = SimpleNamespace(
        is_initialized=lambda: True,
        cluster_resources=lambda: {"GPU": 2},
        remote=lambda **_: lambda function: SimpleNamespace(remote=function),
        wait=lambda pending: (pending[:1], []),
        get=lambda result: result,
    )
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setattr(cluster, "attempt", lambda _: cluster.os.environ["CUDA_VISIBLE_DEVICES"])
    seen = {}
    cluster.run_on_ray(["task"], seen.__setitem__, "unused", 1, gpus)
    assert seen == {"task": visible}


class Watched:
    """Pixels that note which thread reads which rows."""

    def __init__(self):
        self.reads = []

    def __getitem__(self, rows):
        self.reads.append((threading.current_thread() is threading.main_thread(), rows.tolist()))
        return np.broadcast_to(rows[:, None, None, None], (len(rows), 4, 4, 3)).astype(np.uint8)


def examples_of(source):
    return Examples(np.arange(20), np.arange(20) % 2, np.zeros(20, np.int64), source)


def test_data_that_the_gpu_cannot_hold_is_read_a_step_ahead():
    source = Watched()
    batches = Batches(examples_of(source), resolve({"batch_size": 4}), torch.device("meta"))
    source.reads.clear()
    for step in range(3):
        batches[step]
    assert source.reads[:3] == [(not n, batches.sampler.rows(n).tolist()) for n in range(3)]


def test_reading_ahead_gives_the_rows_that_are_asked_for():
    loader = Loader(examples_of(Watched()), torch.device("cpu"))
    loader.prefetches = True
    loader.batch(np.array([1]), following=np.array([7, 8]))  # and then others are wanted
    images = torch.cat([batch.images for batch in loader.in_order(6)])
    assert (255 * images[:, 0, 0, 0]).round().tolist() == list(range(20))


@pytest.mark.parametrize(
    ("platform", "expected"),
    [
        ("linux", r"modekit 'C:\data' 'R&D' 'my runs\'"),
        ("win32", r'modekit C:\data "R&D" "my runs\\"'),
    ],
)
def test_a_command_is_quoted_for_the_systems_shell(platform, expected, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        line = command_line(["modekit", "C:\\data", "R&D", "my runs\\"])
    assert line == expected


def test_onednn_changes_no_answer_and_no_gradient():
    layer, inputs = torch.nn.Linear(24, 8), torch.randn(3, 24, 5).mT
    expected = layer(inputs)
    with OneDnnLinear():
        assert layer(inputs).requires_grad
        with torch.no_grad():
            torch.testing.assert_close(layer(inputs), expected)
            torch.testing.assert_close(layer(inputs[0, 0]), expected[0, 0])


def test_a_torch_without_onednns_private_operator_still_works(monkeypatch):
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", lambda: None, raising=False)
    monkeypatch.setattr(cpu, "_onednn_works", cpu._onednn_works.__wrapped__)
    with OneDnnLinear(), torch.no_grad():
        assert torch.nn.Linear(2, 3)(torch.ones(1, 2)).shape == (1, 3)


PAGE_FAULTS = """
import resource
from modekit.train.hardware.cpu import keep_freed_memory

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    len(b"x" * 2**26)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

print(min(faults() for _ in range(4)))
keep_freed_memory()
print(min(faults() for _ in range(4)))
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_kept(monkeypatch):
    """In a process of its own, since earlier tests leave the heap in any state."""
    for name in ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"):
        monkeypatch.delenv(name, raising=False)
    before, after = map(int, subprocess.check_output([sys.executable, "-c", PAGE_FAULTS]).split())
    assert after < before / 2
