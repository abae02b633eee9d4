"""What `train` returns, and the run's copy of it."""

from dataclasses import asdict, dataclass
from pathlib import Path

from modekit.core.files import write_json
from modekit.core.run import Run


@dataclass(frozen=True)
class TrainResult:
    """Accuracies are those of the kept checkpoint, which is the one at `kept_step`.

    With SWAD it is the mean of the weights from `averaged_from_step` to that step. Step 0 is the
    parent, under `--init`.

    `final_loss` is the last step's objective. `clean_loss` and `explored_loss` are MODE's means
    over the last epoch. `seconds_per_step` is the median, without evaluation.

    A probe's fit counts as one step. Its `held_out_accuracy` is the mean over sources left out in
    turn, or with one source that of the validation images.
    """

    run: Path
    validation_accuracy: float
    target_accuracy: float | None
    final_loss: float
    seconds_per_step: float
    resumed_from_step: int
    steps: int
    kept_step: int
    clean_loss: float | None = None
    explored_loss: float | None = None
    averaged_from_step: int | None = None
    held_out_accuracy: float | None = None


def stored_result(run: Run) -> TrainResult:
    figures = run.read(Run.RESULT)
    return TrainResult(run=run.path, **figures | {"resumed_from_step": figures["steps"]})


def store_result(run: Run, result: TrainResult) -> None:
    """From here on the run is finished."""
    write_json(run / Run.RESULT, {k: v for k, v in asdict(result).items() if k != "run"})
    (run / Run.STATE).unlink(missing_ok=True)
