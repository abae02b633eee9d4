"""What is found out about a site."""

from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt

from modekit.core.loading import Failure
from modekit.core.predictions import Predictions
from modekit.core.results import Brief, image_frame
from modekit.core.scores import ClassScore, Floats
from modekit.theory.transport import SourceDistance

if TYPE_CHECKING:
    from pandas import DataFrame

Verdict = Literal["near", "shifted", "far"]
Basis = Literal["labels", "adaptation", "referee", "features", "predictions"]

HISTORY_FORMAT = 1


class PastCheck(BaseModel):
    """A line of `--history`. `model` is the card's identity, and the rest is as in `Assessment`."""

    model_config = ConfigDict(allow_inf_nan=False)

    format: int = HISTORY_FORMAT
    time: datetime
    model: str
    target: str
    verdict: Verdict
    estimated_accuracy: float
    accuracy_range: tuple[float, float]
    look_shift: float
    predicted: dict[str, NonNegativeInt]
    unknown: float | None = None
    changed_rates: list[str] = []

    @property
    def images(self) -> int:
        return sum(self.predicted.values())

    def share(self, name: str) -> float:
        return self.predicted.get(name, 0) / max(1, self.images)


@dataclass(frozen=True)
class Check:
    """What the target's labels show. They enter no estimate. `risk` is the cross-entropy."""

    images: int
    accuracy: float
    interval: tuple[float, float]
    risk: float


@dataclass(frozen=True)
class Outlier:
    """An image, and the distance from its signature to the nearest one of any source."""

    path: str
    distance: float
    label: str
    confidence: float


@dataclass(frozen=True)
class Referee:
    """`weight` is its part in the estimate, from 0 to 1.

    `agreement` is the share of the sample on which it gives the model's answer, and `confidence`
    its own mean there. It is not `independent` if one of the two models taught the other.
    """

    weight: float
    agreement: float
    confidence: float
    independent: bool


@dataclass(frozen=True)
class LabelledAccuracy:
    """What the labels of `--labels` show. `coverage` is None where the interval has no guarantee.

    `skipped` counts the empty cells before the last label. `narrowed` is by the referee.
    `learned` of the `images` are labels that `adapt` learned, and scored by cross-validation.
    """

    images: int
    skipped: int
    accuracy: float
    interval: tuple[float, float]
    coverage: float | None
    narrowed: bool
    learned: int = 0


@dataclass(frozen=True, repr=False)
class Assessment(Brief):
    """How far a site is, and the likely accuracy there.

    `signatures` has the distances to the sources, or to the baseline if there is one. `changes` and
    `advice` are sentences. It is not `complete` if much of it could not be read, and `adapted`
    if the model was adapted to it. `typical_images` are the site's, and the nearest source's.

    `predicted` counts the sample's predictions, and `rate_changes` has the classes whose share has
    clearly changed, from what to what. `look_shift` and `feature_shift` are 0 for images like the
    known ones, and `unknown` is the share that an exported file flags. `per_class` needs labels.
    The model is `in_doubt` at the site unless the verdict is near or labels vouch for it.
    """

    target: str
    images: int
    sampled: int
    verdict: Verdict
    reason: str
    nearest: str
    estimated_accuracy: float
    accuracy_range: tuple[float, float]
    reference_accuracy: float
    check: Check | None
    signatures: dict[str, SourceDistance]
    outliers: list[Outlier]
    notes: list[str]
    failures: list[Failure]
    clouds: dict[tuple[str, str], Floats] = field(repr=False, compare=False)
    _: KW_ONLY
    changes: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    referee: Referee | None = None
    labels: LabelledAccuracy | None = None
    complete: bool = True
    adapted: bool = False
    in_doubt: bool = True
    estimated_from: Basis = "predictions"
    per_class: dict[str, ClassScore] = field(default_factory=dict)
    predicted: dict[str, int] = field(default_factory=dict)
    rate_changes: dict[str, tuple[float, float]] = field(default_factory=dict)
    look_shift: float = 0
    feature_shift: float | None = None
    unknown: float | None = None
    history: list[PastCheck] = field(default_factory=list, repr=False, compare=False)
    typical_images: tuple[list[str], list[str]] = field(default=([], []), repr=False, compare=False)
    sample: tuple[tuple[str, ...], Predictions] = field(repr=False, compare=False)

    _shown = "target verdict estimated_accuracy"

    def to_frame(self) -> "DataFrame":
        """A row for each sampled image, with a column for each class's probability."""
        classes, found = self.sample
        labels = [classes[label] for label in found.predicted]
        columns = {"path": found.keys["path"], "label": labels, "confidence": found.confidence}
        return image_frame(columns, classes, found.probabilities)

    @property
    def basis(self) -> str:
        """What the estimate and its range rest on, in a sentence."""
        if self.estimated_from == "labels" and self.labels:
            how = ", narrowed by the referee" * self.labels.narrowed
            how += ", cross-validated when it was adapted" * bool(self.labels.learned)
            level, count = self.labels.coverage, self.labels.images
            return f"That is a {level:.0%} interval from {count} labels{how}."
        if self.estimated_from == "adaptation":
            return "That rests on the labels of its adaptation, whose images looked like these."
        if self.estimated_from == "referee" and self.referee:
            return f"The referee makes the same prediction for {self.referee.agreement:.0%}."
        return f"That is a heuristic, from the model's own {self.estimated_from}."
