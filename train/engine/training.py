"""All that one run's training works on, and how often it is evaluated."""

import math
from dataclasses import dataclass

from modekit.train.config.settings import Settings
from modekit.train.data.batches import Batches
from modekit.train.engine.method import Method
from modekit.train.engine.update import Updater
from modekit.train.engine.validation import Validation

_MOST_EVALUATIONS, _EVALUATIONS_IF_AVERAGED = 100, 4
_SWAD_PERIOD, _LEAST_SWAD_EVALUATIONS = 100, 20


def evaluation_period(settings: Settings, steps: int, per_epoch: int) -> int:
    if settings.evaluate_every:
        return settings.evaluate_every
    if settings.swad.enabled:
        return max(1, min(_SWAD_PERIOD, steps // _LEAST_SWAD_EVALUATIONS))
    most = _EVALUATIONS_IF_AVERAGED if settings.select_by == "average" else _MOST_EVALUATIONS
    return per_epoch * math.ceil(steps / per_epoch / most)


@dataclass(frozen=True)
class Training:
    """With `scores_start`, the weights before step 1 compete too."""

    settings: Settings
    method: Method
    updater: Updater
    batches: Batches
    validation: Validation
    steps: int
    scores_start: bool = False
