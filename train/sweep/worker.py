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
from modekit.train.fit.run import fit_run
from modekit.train.hardware.cpu import keep_freed_memory
from modekit.train.runs.folder import code_of
from modekit.train.runs.resume import check_same_code, resumed_settings
from modekit.train.sweep.data_digest import data_digests
from modekit.train.sweep.records import Record, changed_domains, other_data
from modekit.train.sweep.tasks import Task
from modekit.train.sweep.variants import adapted_error

TASK = TypeAdapter(Task)


def attempt(task: Task) -> str | None:
    """None, or why the run failed."""
    os.chdir(task.directory)
    task.folder.log(task.job).parent.mkdir(exist_ok=True)
    handler = logging.FileHandler(
        task.folder.log(task.job), "a", "utf-8", errors="backslashreplace"
    )
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    try:
        task.folder.write(_train(task))
    except ModekitError as error:
        log.error("%s", error)
        return str(error)
    except Exception as error:  # whatever it is, the other runs go on
        log.exception("The run failed")
        return f"{type(error).__name__}: {error}"
    return None


def _train(task: Task) -> Record:
    settings = task.settings()
    if code_of(settings) != task.code:
        raise InputError(f"The file of {task.job.variant} has changed since the sweep began.")
    if names := changed_domains(task.digests, data_digests(task.data, task.reading)):
        raise other_data(task.data, f"{listing(names)} changed while the sweep ran")
    run = Run(task.folder.run(task.job))
    if run.started:  # what the settings leave open stays as the run has settled it
        given = {key: value for key, value in settings.flat().items() if value is not None}
        try:
            check_same_code(run, settings)
            settings = resumed_settings(run, given)
        except InputError:
            task.folder.set_aside(task.job)
    result = fit_run(
        task.data,
        settings,
        run if run.started else run.path,
        scored="every" if task.every_checkpoint else "last",
    )
    if result.target_accuracy is None:
        raise ModekitError(
            f"No image of the target could be scored. Fix that, and delete {run.path}."
        )
    if (card := run.card()).adapted_to:
        raise adapted_error(card)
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
        data=task.digests,
        **run.read(Run.CHECKPOINTS),
    )


def _stop_with_the_sweep() -> None:
    """The sweep holds standard input open, so that ends with it even if it is killed."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    """A task on a line of standard input; the last line of standard output says why it failed."""
    task = TASK.validate_json(sys.stdin.buffer.readline())
    keep_freed_memory()
    Thread(target=_stop_with_the_sweep, daemon=True).start()
    if failure := attempt(task):
        print(" ".join(failure.split()))
        sys.exit(1)
