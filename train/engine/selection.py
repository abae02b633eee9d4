"""Choosing the weights that a run keeps, from the sources' validation images alone."""

from modekit.core.console import log
from modekit.train.config.settings import Settings
from modekit.train.data.batches import Batches
from modekit.train.engine.method import Method
from modekit.train.engine.state import Progress, Stateful, snapshot
from modekit.train.engine.swad import Swad, Valley, find_valley
from modekit.train.engine.validation import Scores, Validation
from modekit.train.hardware import seeds

_MOST_SWAD_BATCHES = 500
_SELECTS_BY: dict[str, str] = {
    "accuracy": "validation_accuracy",
    "balanced-accuracy": "validation_balanced_accuracy",
    "mean-domain": "validation_mean_domain",
    "worst-domain": "validation_worst_domain",
    "last": "step",
}


class Selector:
    """Keeps the checkpoint with the best score, and of equal ones the later."""

    def __init__(self, method: Method, settings: Settings) -> None:
        self._method, self._settings = method, settings
        self.state: dict[str, Stateful] = {}

    def after_step(self) -> None:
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


class SwadSelector(Selector):
    """Keeps SWAD's average. The only checkpoint that competes with it is a parent's, at step 0."""

    def __init__(
        self, method: Method, settings: Settings, batches: Batches, validation: Validation
    ) -> None:
        super().__init__(method, settings)
        self._batches, self._validation = batches, validation
        self._swad = self.state["swad"] = Swad(method.classifier, settings.swad)

    def after_step(self) -> None:
        self._swad.add_step()

    def after_evaluation(self, progress: Progress) -> None:
        if progress.step:
            self._swad.end_segment(_after_steps(progress, "validation_loss"))
        else:
            super().after_evaluation(progress)

    def ends_training(self, progress: Progress) -> bool:
        valley = self._valley(progress)
        return bool(valley and valley.closed)

    def after_training(self, progress: Progress) -> None:
        seeds.reseed(self._settings.seed, seeds.AVERAGE)
        count = min(_MOST_SWAD_BATCHES, self._batches.steps_per_epoch)
        self._swad.apply(self._batches[step].images for step in range(count))
        ends = [0, *map(int, _after_steps(progress, "step"))]
        valley = self._valley(progress) or Valley(len(ends) - 2, len(ends) - 2, closed=False)
        first, last = ends[valley.first] + 1, ends[valley.last + 1]
        log.info("SWAD: the mean of steps %d to %d", first, last)
        scores = self._validation.evaluate(self._method.classifier)
        if self._offer(progress, scores | {"step": last}):
            progress.averaged_from = first

    def _valley(self, progress: Progress) -> Valley | None:
        return find_valley(_after_steps(progress, "validation_loss"), self._settings.swad)


def selector_for(
    method: Method, settings: Settings, batches: Batches, validation: Validation
) -> Selector:
    if settings.swad.enabled:
        return SwadSelector(method, settings, batches, validation)
    return Selector(method, settings)


def _after_steps(progress: Progress, name: str) -> list[float]:
    return [row[name] for row in progress.evaluations if row["step"]]
