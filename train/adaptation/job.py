"""All that one adaptation works on."""

from dataclasses import dataclass

from modekit.core.card import Card
from modekit.core.lineage import Lineage
from modekit.core.model import Model
from modekit.core.run import Run
from modekit.train.adaptation.request import AdaptOptions
from modekit.train.adaptation.site import SiteImages
from modekit.train.adaptation.teaching import Teaching
from modekit.train.config.settings import Settings
from modekit.train.data.sources import Sources
from modekit.train.engine.method import Method
from modekit.train.runs.load import TrainedModel


@dataclass(frozen=True)
class Job:
    """`sources` is None where their images are gone.

    `trains` is whether the user asked for steps, or for none. Without the `portfolio`, training is
    the only remedy.
    """

    run: Run
    settings: Settings
    options: AdaptOptions
    parent: TrainedModel
    sources: Sources | None
    site: SiteImages
    teaching: Teaching | None
    inherited: Lineage
    trains: bool | None
    portfolio: bool

    @property
    def teacher_weight(self) -> float:
        return self.teaching.weight if self.teaching else 0


@dataclass(frozen=True)
class Adapted:
    """The `method` that has the new weights, as a `model`, and how its training went."""

    method: Method
    model: Model
    final_loss: float
    seconds_per_step: float
    steps: int
    resumed_from_step: int = 0

    @property
    def card(self) -> Card:
        return self.model.card
