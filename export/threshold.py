"""The confidence below which a file calls its answer uncertain."""

from pathlib import Path

from modekit.core.card import Card
from modekit.core.console import log
from modekit.core.data.dataset import DomainDataset
from modekit.core.data.index import index_dataset
from modekit.core.data.reading import Reading, index_options
from modekit.core.errors import InputError
from modekit.core.evaluation import predict_labelled, unseen
from modekit.core.evaluation.rules import threshold_for
from modekit.core.files import StrPath
from modekit.core.lineage import Lineage
from modekit.core.predictions import Predictions
from modekit.core.run import Run
from modekit.infer import Predictor


def check_request(accuracy: float | None, min_confidence: float | None, labelled: object) -> None:
    if accuracy is not None and not 0 < accuracy < 1:
        raise InputError(f"--accuracy is a fraction between 0 and 1, such as 0.95, not {accuracy}.")
    if min_confidence is not None and not 0 <= min_confidence <= 1:
        raise InputError(f"--min-confidence must lie between 0 and 1, not {min_confidence}.")
    if accuracy is not None and min_confidence is not None:
        raise InputError("--accuracy chooses the threshold, so leave out --min-confidence.")
    if labelled is not None and accuracy is None:
        raise InputError("--labelled needs --accuracy, the accuracy to choose a threshold for.")


def index_labelled(folder: StrPath, card: Card, reading: Reading) -> DomainDataset:
    dataset = index_dataset(folder, model_classes=card.classes, **index_options(reading))
    for problem in dataset.problems:
        log.warning("%s", problem)
    return dataset


def unseen_answers(file: Path, dataset: DomainDataset, run: Run) -> Predictions:
    """The file's answers on labelled images, without those that its run has seen."""
    model = Predictor(file, device="cpu")
    found = predict_labelled(model, dataset)
    seen = Lineage.of_run(run).has_seen(found.keys, model.card.frame)
    return unseen(found, seen, dataset.name, " with --labelled")


def with_threshold(card: Card, accuracy: float, found: Predictions) -> tuple[Card, float]:
    """The card with a threshold for that accuracy, and the share of the images that reach it."""
    threshold = threshold_for(accuracy, found)
    changed = card.with_rules(min_confidence=threshold, wanted_accuracy=accuracy)
    return changed, float((found.confidence >= threshold).mean())
