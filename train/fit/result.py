"""What `train` returns, and the run's copy of it."""

from dataclasses import asdict, dataclass
from pathlib import Path

from modekit.core.evaluation.results import Interval
from modekit.core.files import write_json
from modekit.core.run import Run
from modekit.core.scores import clopper_pearson, warn_if_few


@dataclass(frozen=True)
class TrainResult:
    """Accuracies are those of the kept checkpoint, which is the one at `kept_step`.

    With SWAD it is the mean of the weights from `averaged_from_step` to that step. Step 0 is the
    parent, under `--init`.

    `final_loss` is the last step's objective. `clean_loss` and `explored_loss` are MODE's means
    over the last epoch. `seconds_per_step` is the median, without evaluation.

    A probe's fit counts as one step. Its `held_out_accuracy` is the mean over sources left out in
    turn, or with one source that of the validation images.

    The intervals are Clopper and Pearson's, at 95%. Runs of the first release have none.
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
    validation_interval: Interval | None = None
    target_interval: Interval | None = None


def stored_result(run: Run) -> TrainResult:
    figures = run.read(Run.RESULT)
    figures |= {key: tuple(value) for key, value in figures.items() if isinstance(value, list)}
    return TrainResult(run=run.path, **figures | {"resumed_from_step": figures["steps"]})


def interval_of(accuracy: float, images: int, domain: str) -> Interval:
    """It also warns of a score that rests on a handful of images."""
    interval = clopper_pearson(round(accuracy * images), images)
    warn_if_few(images, interval, f"{domain} accuracy")
    return interval


def store_result(run: Run, result: TrainResult) -> None:
    """From here on the run is finished."""
    write_json(run / Run.RESULT, {k: v for k, v in asdict(result).items() if k != "run"})
    (run / Run.STATE).unlink(missing_ok=True)
