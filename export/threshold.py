"""The thresholds that are chosen on labelled images, and which images those are."""

from dataclasses import dataclass
from pathlib import Path

from modekit.core.card import Card
from modekit.core.console import log
from modekit.core.data.dataset import DomainDataset
from modekit.core.data.index import index_dataset
from modekit.core.data.reading import Reading, index_options
from modekit.core.errors import InputError
from modekit.core.evaluation import predict_labelled, unseen
from modekit.core.evaluation.operating_point import PointScores
from modekit.core.evaluation.rules import threshold_for
from modekit.core.files import StrPath
from modekit.core.lineage import Lineage
from modekit.core.predictions import Predictions
from modekit.core.run import Run
from modekit.core.scores import UNLABELLED, Integers
from modekit.core.site_predictions import SitePredictions
from modekit.export.operating_point import Goal
from modekit.infer import Predictor


def check_request(
    accuracy: float | None, min_confidence: float | None, labelled: object, has_goal: bool
) -> None:
    if accuracy is not None and not 0 < accuracy < 1:
        raise InputError(f"--accuracy is a fraction between 0 and 1, such as 0.95, not {accuracy}.")
    if min_confidence is not None and not 0 <= min_confidence <= 1:
        raise InputError(f"--min-confidence must lie between 0 and 1, not {min_confidence}.")
    if accuracy is not None and min_confidence is not None:
        raise InputError("--accuracy chooses the threshold, so leave out --min-confidence.")
    if labelled is not None and accuracy is None and not has_goal:
        raise InputError("--labelled needs --accuracy, --recall or --cost, to choose a threshold.")


def index_labelled(folder: StrPath, card: Card, reading: Reading) -> DomainDataset:
    dataset = index_dataset(folder, model_classes=card.classes, **index_options(reading))
    for problem in dataset.problems:
        log.warning("%s", problem)
    return dataset


@dataclass(frozen=True)
class Chosen:
    """`kept` is the share of the images that reach the card's `min_confidence`."""

    card: Card
    point: PointScores | None = None
    kept: float | None = None


@dataclass(frozen=True)
class Thresholds:
    """Each is chosen on the `labelled` images if there are any, or else on the validation images.

    For the `goal`, what an adapted run has `stored` of its site comes before the latter.
    """

    run: Run
    accuracy: float | None
    goal: Goal | None
    labelled: DomainDataset | None
    stored: SitePredictions | None

    @classmethod
    def of(
        cls, run: Run, accuracy: float | None, goal: Goal | None, labelled: DomainDataset | None
    ) -> "Thresholds":
        stored = SitePredictions.of_run(run) if goal and labelled is None else None
        return cls(run, accuracy, goal, labelled, stored)

    @property
    def site(self) -> str | None:
        """Where the operating point is chosen. A card holds no local path."""
        if self.labelled is not None:
            return Path(self.labelled.name).resolve().name
        return self.stored.site if self.stored else None

    @property
    def on_validation(self) -> bool:
        return self.labelled is None and bool(self.accuracy or (self.goal and not self.stored))

    def check(self, card: Card, validation: Integers, same_answers: bool) -> None:
        """Refuse what the labels alone rule out, before the network is traced."""
        if self.goal is None:
            return
        labels = validation
        if self.labelled is not None:
            labels = self.labelled.labels_among(card.classes)
        elif self.stored:
            self.goal.require_fit(self.stored, same_answers)
            labels = self.stored.predictions.labels
        self.goal.require_enough(labels[labels != UNLABELLED], self.site)

    def choose(self, card: Card, file: Path, validation: Predictions | None) -> Chosen:
        """`validation` has the answers of the `file`, which has neither threshold yet."""
        found = validation if self.labelled is None else self._answers(file, self.labelled)
        point = None
        if self.goal:
            own = self.stored.predictions if self.stored else found
            assert own is not None
            card, point = self.goal.choose(card, own, self.site)
        if self.accuracy is None:
            return Chosen(card, point)
        assert found is not None
        found = found.decided(card)
        threshold = threshold_for(self.accuracy, found)
        card = card.with_rules(min_confidence=threshold, wanted_accuracy=self.accuracy)
        return Chosen(card, point, float((found.confidence >= threshold).mean()))

    def _answers(self, file: Path, dataset: DomainDataset) -> Predictions:
        """Without the images that the run has seen. A copy is no further evidence."""
        model = Predictor(file, device="cpu")
        found = predict_labelled(model, dataset, keep_probabilities=True)
        seen = Lineage.of_run(self.run).has_seen(found.keys, model.card.frame)
        remedy = " with --labelled"
        if self.goal and SitePredictions.of_run(self.run):
            remedy += ", or leave that out: the run keeps predictions that did not learn its labels"
        return unseen(found, seen, dataset.name, remedy).distinct
