"""Making one run of a sweep, and its record, in a process that does nothing else."""

import logging
import os
import signal
import sys
from threading import Thread

from pydantic import TypeAdapter

from modekit.core.console import log
from modekit.core.errors import InputError, ModekitError, listing
from modekit.core.run import Run
from modekit.core.stopping import handling_signals
from modekit.train.auto.run import run_search
from modekit.train.auto.search import CANDIDATES, State, is_search
from modekit.train.data.dataset import Dataset
from modekit.train.fit.result import TrainResult
from modekit.train.fit.target import Checkpoints, Scored
from modekit.train.fit.trial import Trial
from modekit.train.hardware.cpu import keep_freed_memory
from modekit.train.methods.registry import resolve
from modekit.train.runs.folder import code_of
from modekit.train.runs.resume import resumed_settings
from modekit.train.sweep.records import Record, changed_domains, other_data
from modekit.train.sweep.tasks import Task, digests_of
from modekit.train.sweep.variants import AUTO

TASK = TypeAdapter(Task)


def attempt(task: Task) -> str | None:
    """None, or why the run failed."""
    os.chdir(task.plan.directory)
    task.folder.log(task.job).parent.mkdir(exist_ok=True)
    handler = logging.FileHandler(
        task.folder.log(task.job), "a", "utf-8", errors="backslashreplace"
    )
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    try:
        with handling_signals():
            task.folder.write(_train(task))
    except ModekitError as error:
        log.error("%s", error)
        return str(error)
    except Exception as error:  # whatever it is, the other runs go on
        log.exception("The run failed")
        return f"{type(error).__name__}: {error}"
    return None


def _train(task: Task) -> Record:
    plan, given, run = task.plan, task.given(), Run(task.folder.run(task.job))
    auto = given["method"] == AUTO
    scored: Scored = "every" if plan.every_checkpoint else "last"
    if not auto and code_of(resolve(given)) != task.code:
        raise InputError(f"The file of {task.job.variant} has changed since the sweep began.")
    dataset = Dataset(plan.data, plan.reading)
    if names := changed_domains(plan.digests, digests_of(dataset, plan.reading)):
        raise other_data(plan.data, f"{listing(names)} changed while the sweep ran")
    if auto:
        state = State(data=plan.data, given=given | {"method": None}, budget=None)
        result: TrainResult = run_search(dataset, state, run.path, is_search(run.path), scored)
    else:
        try:
            if run.started:
                resumed_settings(run, given)
        except InputError:
            task.folder.set_aside(task.job)
        result = Trial(dataset, given, run, scored=scored).run(resuming=run.started)
    if result.target_accuracy is None:
        raise ModekitError(
            f"No image of the target could be scored. Fix that, and delete {run.path}."
        )
    card, scores = run.card(), dict(run.read(Run.CHECKPOINTS, Checkpoints))
    if auto:
        scores["seconds"] = run.read(CANDIDATES, dict)["seconds"]
    return Record(
        job=task.job,
        drawn=task.drawn,
        sources=list(card.sources),
        size=card.size,
        steps=result.steps,
        kept_step=result.kept_step,
        target_accuracy=result.target_accuracy,
        seconds_per_step=result.seconds_per_step,
        settings=task.recipe,
        data=plan.digests,
        defaults=plan.defaults,
        **scores,
    )


def _stop_with_the_sweep() -> None:
    """The sweep holds standard input open, so that ends with it even if it is killed."""
    os.read(sys.stdin.fileno(), 1)
    signal.raise_signal(signal.SIGTERM)  # on Windows, os.kill would call no handler


def main() -> None:
    """A task on a line of standard input; the last line of standard output says why it failed."""
    task = TASK.validate_json(sys.stdin.buffer.readline())
    keep_freed_memory()
    Thread(target=_stop_with_the_sweep, daemon=True).start()
    if failure := attempt(task):
        print(" ".join(failure.split()))
        sys.exit(1)
