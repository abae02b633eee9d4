"""A sweep's runs on a Ray cluster. Ray schedules them, and restarts those whose worker dies."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib.util import find_spec

from modekit.core.console import log
from modekit.core.errors import InputError
from modekit.train.sweep.local import Report
from modekit.train.sweep.tasks import Task
from modekit.train.sweep.worker import attempt

_RESTARTS = 3


def require_ray() -> None:
    if not find_spec("ray"):
        raise InputError("--ray needs Ray: pip install 'modekit[ray]'.")


def run_on_ray(tasks: Sequence[Task], report: Report, address: str, cpus: int, gpus: float) -> None:
    import ray

    with redirect_stdout(sys.stderr), _connected(address):  # Ray prints its news of dead workers
        available = ray.cluster_resources().get("GPU", 0)
        if available and not gpus:
            log.warning("The runs take none of the cluster's %d GPUs. Add --gpus 1", available)
        # One call a worker: its folder, its log handler and its GPU memory end with the run.
        remote = ray.remote(num_cpus=cpus, num_gpus=gpus, max_calls=1, max_retries=_RESTARTS)(
            attempt if gpus else _attempt_without_gpus
        )
        pending = {remote.remote(task): task for task in tasks}
        try:
            while pending:
                [done], _ = ray.wait(list(pending))
                try:
                    failure = ray.get(done)
                except ray.exceptions.RayError as error:
                    failure = str(error).strip().splitlines()[-1]
                report(pending.pop(done), failure)
        finally:
            for unfinished in pending:
                ray.cancel(unfinished)


def _attempt_without_gpus(task: Task) -> str | None:
    """Ray shows a node's GPUs to a task that asked for none, so all would take the first."""
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # Windows drops an empty variable
    return attempt(task)


@contextmanager
def _connected(address: str) -> Iterator[None]:
    """A program that is connected already keeps its connection."""
    import ray

    if ray.is_initialized():
        yield
        return
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"Cannot reach Ray at {address}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()
