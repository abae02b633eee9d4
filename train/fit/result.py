"""What `train` returns, and the run's copy of it."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from modekit.core.files import write_json
from modekit.core.predictions import Predictions
from modekit.core.results import Brief, class_frame
from modekit.core.run import Run
from modekit.core.scores import ClassScore, Interval, clopper_pearson, warn_if_few

if TYPE_CHECKING:
    from pandas import DataFrame

Result = TypeVar("Result", bound="TrainResult")


@dataclass(frozen=True, repr=False)
class TrainResult(Brief):
    """Accuracies are those of the kept checkpoint, which is the one at `kept_step`.

    With SWAD it is the mean of the weights from `averaged_from_step` to that step. Step 0 is the
    parent, under `--init`.

    `final_loss` is the last step's objective. `clean_loss` and `explored_loss` are MODE's means
    over the last epoch. `seconds_per_step` is the median, without evaluation.

    A probe's fit counts as one step. The `held_out_accuracy` of a probe, or of `--auto`'s choice,
    is the mean balanced accuracy on sources left out in turn. It is None with one source.

    `per_class` and `per_domain` are of the validation images. The intervals are Clopper and
    Pearson's, at 95%. What a run of an earlier format did not store is None or empty.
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
    target_balanced_accuracy: float | None = None
    per_class: dict[str, ClassScore] = field(default_factory=dict)
    per_domain: dict[str, float] = field(default_factory=dict)
    per_domain_interval: dict[str, Interval] = field(default_factory=dict)
    target_per_class: dict[str, ClassScore] = field(default_factory=dict)

    _shown = "run validation_accuracy target_accuracy"

    def to_frame(self) -> "DataFrame":
        """A column for each class, with its scores on the validation images."""
        return class_frame(self.per_class)


def stored_result(run: Run, kind: type[Result], **more: object) -> Result:
    result = run.read(Run.RESULT, kind, None, run=run.path, **more)
    return replace(result, resumed_from_step=result.steps)


def interval_of(found: Predictions, domain: str) -> Interval:
    """It also warns of a score that rests on a handful of images."""
    interval = clopper_pearson(int(found.correct.sum()), len(found))
    warn_if_few(len(found), interval, f"{domain} accuracy")
    return interval


def store_result(run: Run, result: TrainResult) -> None:
    """From here on the run is finished."""
    write_json(run / Run.RESULT, {k: v for k, v in asdict(result).items() if k != "run"})
    (run / Run.STATE).unlink(missing_ok=True)
