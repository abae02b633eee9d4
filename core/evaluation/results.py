"""What `evaluate` returns. Intervals are Clopper and Pearson's, at 95%."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from modekit.core.evaluation.against import Against
from modekit.core.evaluation.operating_point import PointScores
from modekit.core.loading import Failure
from modekit.core.results import Brief, class_frame
from modekit.core.scores import ClassScore, Coverage, Interval

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True)
class Mistake:
    path: str
    label: str
    predicted: str
    confidence: float


@dataclass(frozen=True)
class SuspectLabel:
    """`plausibility` is the probability that the given label has, from 0 to 1."""

    path: str
    label: str
    suggested: str
    plausibility: float


@dataclass(frozen=True)
class UnknownScores:
    """How a file's rule does. `images` are those of classes that the model lacks.

    `detected` is the share of them that it flags, and `false_alarms` that of all the others.
    """

    images: int
    auroc: float | None
    detected: float | None
    false_alarms: float


@dataclass(frozen=True)
class Accepted:
    """The images that a file flags neither as uncertain nor as unknown, and their `share` of all.

    In `accuracy`, an image of a class that the model lacks is a mistake. `known_accuracy` leaves
    those out.
    """

    images: int
    share: float
    accuracy: float | None
    accuracy_interval: Interval
    known_accuracy: float | None


@dataclass(frozen=True, repr=False)
class Evaluation(Brief):
    """`failures` enter no score, and images of `unknown_classes` only `unknown` and `accepted`.

    `trained_on` counts the images that the model was trained or validated on. They enter no score,
    unless it `includes_seen`. An ONNX file knows only those whose labels `adapt` learned.
    `suspect_labels` come with a run's report, the least plausible first. `adapted_to` are the sites
    that the model was adapted to, on which a score is not that of an unseen domain. `blank`
    are the scored images that decode to nearly one colour.

    All answers follow a file's `operating_point`. With `against`, `trained_on` counts the images
    that either model has seen.
    """

    accuracy: float
    images: int
    balanced_accuracy: float
    calibration_error: float
    per_class: dict[str, ClassScore]
    per_domain: dict[str, float]
    coverage: list[Coverage]
    mistakes: list[Mistake]
    unknown_classes: dict[str, int]
    failures: list[Failure]
    trained_on: int | None = None
    accuracy_interval: Interval = (0, 1)
    per_domain_interval: dict[str, Interval] = field(default_factory=dict)
    unknown: UnknownScores | None = None
    accepted: Accepted | None = None
    suspect_labels: list[SuspectLabel] | None = None
    adapted_to: tuple[str, ...] = ()
    includes_seen: bool = False
    blank: list[str] = field(default_factory=list)
    operating_point: PointScores | None = None
    against: Against | None = None

    _shown = "accuracy balanced_accuracy images"

    def to_frame(self) -> "DataFrame":
        """A column for each class, with its images, its precision and its recall."""
        return class_frame(self.per_class)
