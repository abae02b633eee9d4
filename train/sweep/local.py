"""A sweep's runs on this machine. Each has a process, so that a crash costs no other run."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from queue import SimpleQueue
from threading import Lock

import torch

from modekit.core.loading import cores
from modekit.train.sweep.tasks import Task
from modekit.train.sweep.worker import TASK

Report = Callable[[Task, str | None], None]

_COMMAND = [sys.executable, "-P", "-c", "from modekit.train.sweep.worker import main; main()"]
_NEW_GROUP = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)  # Windows has no sessions


def threads_each(workers: int, cpus: int | None) -> int:
    return cpus or min(torch.get_num_threads(), max(1, cores() // workers))


def _environment(worker: int, threads: int) -> dict[str, str]:
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "PYTHONUTF8": "1"}
    if count := torch.cuda.device_count():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else range(count)
        environment["CUDA_VISIBLE_DEVICES"] = str(gpus[worker % count])
    return environment


def _converse(process: subprocess.Popen[bytes], task: Task) -> list[str]:
    """What the worker prints. Its input stays open until it ends: it stops once that closes."""
    assert process.stdin and process.stdout
    output = b""
    with suppress(OSError), process:
        with suppress(OSError, ValueError):  # it has died already, or was told to stop
            process.stdin.write(TASK.dump_json(task) + b"\n")
            process.stdin.flush()
        output = process.stdout.read()
        process.wait()
    return output.decode(errors="replace").splitlines()


def _stop(process: subprocess.Popen[bytes]) -> None:
    """The worker ends its step, and saves. On Windows, `terminate` would kill it at once."""
    assert process.stdin
    with suppress(OSError):
        process.stdin.close()


def run_locally(tasks: Sequence[Task], report: Report, workers: int, cpus: int | None) -> None:
    free: SimpleQueue[dict[str, str]] = SimpleQueue()
    for worker in range(workers):
        free.put(_environment(worker, threads_each(workers, cpus)))
    running: set[subprocess.Popen[bytes]] = set()
    starting, stopped = Lock(), False

    def run(task: Task) -> str | None:
        log = task.folder.log(task.job)
        log.parent.mkdir(exist_ok=True)
        with starting, log.open("ab") as errors:
            if stopped:
                return "not started"
            environment, pipe = free.get(), subprocess.PIPE
            # In a session of its own it is stopped from here, and not by the terminal too.
            process = subprocess.Popen(
                _COMMAND,
                stdin=pipe,
                stdout=pipe,
                stderr=errors,
                env=environment,
                start_new_session=True,
                creationflags=_NEW_GROUP,
            )
            running.add(process)
        lines = _converse(process, task)
        with starting:
            running.remove(process)
        free.put(environment)
        if process.returncode < 0:
            return f"killed by signal {-process.returncode}, perhaps out of memory"
        return (lines or [f"exit status {process.returncode}"])[-1] if process.returncode else None

    with ThreadPoolExecutor(workers) as pool:
        try:
            futures = {pool.submit(run, task): task for task in tasks}
            for future in as_completed(futures):
                report(futures[future], future.result())
        finally:
            with starting:
                stopped = True
                for process in running:
                    _stop(process)
            pool.shutdown(cancel_futures=True)
