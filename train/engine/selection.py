"""Choosing the weights that a run keeps, from the sources' validation images alone."""

from modekit.core.console import log
from modekit.train.config.settings import Settings
from modekit.train.engine.method import Method
from modekit.train.engine.state import Progress, Stateful, snapshot
from modekit.train.engine.swad import Swad, Valley, find_valley
from modekit.train.engine.training import Training
from modekit.train.engine.validation import Scores
from modekit.train.hardware import seeds

_MOST_SWAD_BATCHES = 500
_NOT_AVERAGED = 0.25  # of a run
_SELECTS_BY: dict[str, str] = {
    "accuracy": "validation_accuracy",
    "balanced-accuracy": "validation_balanced_accuracy",
    "mean-domain": "validation_mean_domain",
    "worst-domain": "validation_worst_domain",
    "last": "step",
    "average": "validation_balanced_accuracy",
}


class Selector:
    """Keeps the checkpoint with the best score, and of equal ones the later."""

    def __init__(self, method: Method, settings: Settings) -> None:
        self._method, self._settings = method, settings
        self.state: dict[str, Stateful] = {}

    def after_step(self, step: int) -> None:
        pass

    def after_evaluation(self, progress: Progress) -> None:
        self._offer(progress, progress.evaluations[-1])

    def ends_training(self, progress: Progress) -> bool:
        return False

    def after_training(self, progress: Progress) -> None:
        pass

    def _offer(self, progress: Progress, row: Scores) -> bool:
        """Keep the method's present weights if their scores, in `row`, are the best so far."""
        if better := (score := row[_SELECTS_BY[self._settings.select_by]]) >= progress.best_score:
            progress.best_step, progress.best_score = int(row["step"]), score
            progress.best_weights = snapshot(self._method)
        return better


class Averaging(Selector):
    """Keeps the mean of the weights of a run's later steps. Only a parent, at step 0, competes."""

    def __init__(self, training: Training) -> None:
        super().__init__(training.method, training.settings)
        self._training = training
        self._sums = self.state["swad"] = Swad(training.method.classifier, training.settings.swad)

    def after_step(self, step: int) -> None:
        if step > _NOT_AVERAGED * self._training.steps:
            self._sums.add_step()

    def after_evaluation(self, progress: Progress) -> None:
        if not progress.step:
            super().after_evaluation(progress)

    def after_training(self, progress: Progress) -> None:
        batches = self._training.batches
        seeds.reseed(self._settings.seed, seeds.AVERAGE)
        count = min(_MOST_SWAD_BATCHES, batches.steps_per_epoch)
        self._sums.apply(batches[step].images for step in range(count))
        first, last = self._averaged(progress)
        log.info("Averaging the weights of steps %d to %d", first, last)
        scores = self._training.validation.evaluate(self._method.classifier)
        if self._offer(progress, scores | {"step": last}):
            progress.averaged_from = first

    def _averaged(self, progress: Progress) -> tuple[int, int]:
        return int(_NOT_AVERAGED * progress.step) + 1, progress.step


class SwadSelector(Averaging):
    """The validation loss decides which steps are averaged."""

    def after_step(self, step: int) -> None:
        self._sums.add_step()

    def after_evaluation(self, progress: Progress) -> None:
        if progress.step:
            self._sums.end_segment(_after_steps(progress, "validation_loss"))
        super().after_evaluation(progress)

    def ends_training(self, progress: Progress) -> bool:
        valley = self._valley(progress)
        return bool(valley and valley.closed)

    def _averaged(self, progress: Progress) -> tuple[int, int]:
        ends = [0, *map(int, _after_steps(progress, "step"))]
        valley = self._valley(progress) or Valley(len(ends) - 2, len(ends) - 2, closed=False)
        return ends[valley.first] + 1, ends[valley.last + 1]

    def _valley(self, progress: Progress) -> Valley | None:
        return find_valley(_after_steps(progress, "validation_loss"), self._settings.swad)


def selector_for(training: Training) -> Selector:
    if training.settings.swad.enabled:
        return SwadSelector(training)
    if training.settings.select_by == "average":
        return Averaging(training)
    return Selector(training.method, training.settings)


def _after_steps(progress: Progress, name: str) -> list[float]:
    return [row[name] for row in progress.evaluations if row["step"]]
