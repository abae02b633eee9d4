"""A model's answers on many images, beside what is known of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modekit.core.card import Card
from modekit.core.console import Bar, log
from modekit.core.data.dataset import DomainDataset
from modekit.core.data.problems import blank_problems
from modekit.core.images import Frame, Pixels
from modekit.core.loading import KEY, Failure, Keys, identified, is_blank
from modekit.core.model import Features, Model, Probabilities, outputs_of
from modekit.core.scores import (
    UNLABELLED,
    ClassScore,
    Floats,
    Integers,
    Interval,
    class_scores,
    clopper_pearson,
    group_accuracies,
)


@dataclass(frozen=True)
class Predictions:
    """One entry for each image that could be read. Labels count as the model's classes do.

    `rows` are the images' places in their data set. `probabilities` has no columns where they
    were not kept. `novelty` and `features` are there if the model gives them, and the latter
    were asked for. `keys` and `blank` are there if the images were read from their files.
    """

    rows: Integers
    labels: Integers
    domains: Integers
    predicted: Integers
    confidence: Floats
    probabilities: Probabilities
    failures: list[Failure] = field(default_factory=list)
    novelty: Floats | None = None
    features: Features | None = None
    keys: Keys = field(default_factory=lambda: np.zeros(0, KEY))
    blank: NDArray[np.bool_] | None = None

    @classmethod
    def of(
        cls,
        probabilities: Probabilities,
        labels: Integers | None = None,
        domains: Integers | None = None,
    ) -> "Predictions":
        count = len(probabilities)
        return cls(
            rows=np.arange(count),
            labels=np.full(count, UNLABELLED) if labels is None else labels,
            domains=np.zeros(count, np.int64) if domains is None else domains,
            predicted=probabilities.argmax(axis=1),
            confidence=probabilities.max(axis=1),
            probabilities=probabilities,
            keys=np.zeros(count, KEY),
        )

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Integers | NDArray[np.bool_]) -> "Predictions":
        arrays: dict[str, Any] = {
            name: value[which]
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray)
        }
        return replace(self, **arrays)

    def __add__(self, other: "Predictions") -> "Predictions":
        arrays: dict[str, Any] = {
            name: np.concatenate([value, getattr(other, name)])
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray)
        }
        return replace(self, **arrays, failures=self.failures + other.failures)

    def decided(self, card: Card) -> "Predictions":
        """With the answers of the card's operating point. It needs the `probabilities`."""
        predicted, confidence = _answers(self.probabilities, card)
        return replace(self, predicted=predicted, confidence=confidence)

    @property
    def answers_only(self) -> "Predictions":
        """As `predict_rows` gives them by default."""
        return replace(self, probabilities=self.probabilities[:, :0], features=None)

    @property
    def distinct(self) -> "Predictions":
        """The first of each picture's copies. It needs the `keys`."""
        return self[np.sort(np.unique(self.keys["digest"], return_index=True)[1])]

    @property
    def labelled(self) -> "Predictions":
        return self[self.labels != UNLABELLED]

    @property
    def correct(self) -> NDArray[np.bool_]:
        return np.asarray(self.predicted == self.labels)

    @property
    def accuracy(self) -> float:
        return float(self.correct[self.labels != UNLABELLED].mean())

    @property
    def balanced_accuracy(self) -> float:
        return float(group_accuracies(self.correct, self.labels).mean())

    def per_class(self, classes: Sequence[str]) -> dict[str, ClassScore]:
        return class_scores(self.predicted, self.labels, classes)

    def per_domain(self, names: Sequence[str]) -> dict[str, float]:
        scores = group_accuracies(self.correct, self.domains).tolist()
        return dict(zip((names[i] for i in np.unique(self.domains)), scores, strict=True))

    def per_domain_interval(self, names: Sequence[str]) -> dict[str, Interval]:
        hits, sizes = np.bincount(self.domains, self.correct), np.bincount(self.domains)
        counts = zip(names, hits.astype(int).tolist(), sizes.tolist(), strict=False)
        return {name: clopper_pearson(own, size) for name, own, size in counts if size}

    def confusion(self, true: Integers, classes: int) -> Integers:
        """The rows of the confusion matrix for some `true` classes."""
        rows = (self.predicted[self.labels == label] for label in true)
        return np.array([np.bincount(row, minlength=classes) for row in rows])


def _answers(probabilities: Probabilities, card: Card | None) -> tuple[Integers, Floats]:
    predicted = card.decide(probabilities) if card else probabilities.argmax(axis=1)
    return predicted, probabilities[np.arange(len(predicted)), predicted]


def warn_of_blank(paths: list[str], frame: Frame) -> None:
    """A model gives such images a class all the same."""
    problems = blank_problems(paths, frame)
    for problem in problems[:1]:
        log.warning("%s%s", problem, f", and so do {len(problems) - 1} more" * (len(problems) > 1))


def predict_rows(
    model: Model,
    dataset: DomainDataset,
    rows: Integers,
    title: str,
    *,
    keep_probabilities: bool = False,
    keep_features: bool = False,
    decide: bool = False,
    inspect: Callable[[Pixels], object] | None = None,
) -> Predictions:
    """Decode and predict some of a data set's images. `inspect` is shown each decoded batch.

    The answer is the likeliest class, unless it is to `decide` by the model's operating point.
    """
    readable: list[bool] = []
    failures: list[Failure] = []
    parts = []
    with Bar(title, len(rows)) as bar:
        for batch, keys in identified(map(dataset.path, rows), model.card.frame):
            outputs = outputs_of(model, batch.images)
            answers, features = outputs.probabilities, outputs.features if keep_features else None
            kept = answers if keep_probabilities else answers[:, :0].copy()
            best = _answers(answers, model.card if decide else None)
            own = keys[batch.readable], np.array(list(map(is_blank, batch.images)), bool)
            parts.append((*best, kept, outputs.novelty, features, *own))
            if inspect:
                inspect(batch.images)
            readable += batch.readable
            failures += batch.failures.values()
            bar.advance(len(batch.paths))
    for failure in failures:
        log.warning("unreadable: %s: %s", failure.path, failure.message)
    rows = rows[readable]
    columns: list[Any] = [
        None if column[0] is None else np.concatenate(column) for column in zip(*parts, strict=True)
    ]
    predicted, confidence, probabilities, *extra = columns
    warn_of_blank(extra[-2]["path"][extra[-1]].tolist(), model.card.frame)
    labels, domains = dataset.labels_among(model.card.classes)[rows], dataset.domains[rows]
    return Predictions(
        rows, labels, domains, predicted, confidence, probabilities, failures, *extra
    )
