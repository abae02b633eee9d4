"""The cheap remedies: a new head on features that are computed once. All of it is NumPy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from modekit.core.centring import SHIFTED, Centring
from modekit.core.lineage import Mask
from modekit.core.linear import logits_of
from modekit.core.scores import Floats, Integers
from modekit.train.adaptation.self_training import MOST_LABELS, SelfTraining, class_mix

SHARE = 0.75  # of the way to the site's mean. All the way loses where the site is mostly one class

_LEAST_SPREAD, _MOST_SOURCE_LOSS = 0.35, 0.1
_LEAST_SHARE, _LOST = 0.25, 0.2  # of an even share, and of the class's share before
_FOLDS = 10
_PREFERENCE = 5  # in the summed log loss: few labels often choose a worse head by chance
_START_DEVIATION = 1.5
_FREEDOMS = (15, 60)  # the prior variance of the change in a logit

Fitted = tuple[Floats, Floats]  # a head, and its logits, which begin with the labelled images'


@dataclass(frozen=True)
class View:
    """One network's `features` of a site's images, and its own `head`.

    `unseen` marks the labelled images whose labels the network has not learned, and `trained`
    says whether it was fine-tuned at the site.
    """

    name: str
    features: Floats
    head: Floats
    centring: Centring | None
    unseen: Mask
    trained: bool = False

    @property
    def shifted(self) -> bool:
        return self.centring is not None and self.centring.shift(self.features) > SHIFTED

    def named(self, head: str) -> str:
        return ", ".join(filter(None, [self.name, head]))


@dataclass(frozen=True)
class Candidate:
    """A head for a view. `logits` are of the labelled images, from heads fitted without them.

    One that is `preferred` has the benefit of the doubt at a site that differs from the sources.
    """

    name: str
    view: View
    head: Floats
    logits: Floats
    preferred: bool = False


def why_not_centre(view: View, source_accuracy: float | None, suits: bool) -> str | None:
    """Without labels, centring is only safe where none of these holds. It `suits` some models."""
    if (centring := view.centring) is None:
        return "the sources' images are gone"
    if not view.shifted:
        return "the site is like a source in the model's features"
    if not suits:  # centring has cost a fine-tuned ResNet 12 points
        return "no step without labels has proved safe for a fine-tuned convolutional network"
    if centring.accuracy < (source_accuracy or 0) - _MOST_SOURCE_LOSS:
        return f"a head that is fitted again has only {centring.accuracy:.0%} on the sources"
    if centring.spread(view.features) < _LEAST_SPREAD:
        return "the site seems to have few of the classes, where centring does harm"
    return None


def lost_class(before: Integers, after: Integers, classes: int) -> int | None:
    """A class that was often predicted, and now hardly ever is."""
    old, new = (np.bincount(each, minlength=classes) for each in (before, after))
    common = max(5, _LEAST_SHARE * len(before) / classes)
    lost = np.flatnonzero((old >= common) & (new < _LOST * np.minimum(old, len(after) / classes)))
    return int(lost[0]) if len(lost) else None


def candidates(view: View, rows: Integers, labels: Integers) -> list[Candidate]:
    """Heads that learn the `labels` of some `rows`, tied to the view's own or to a centred one.

    They are fitted with the labels' mix of classes added to the logits, and predict without it. So
    each class counts alike, and one that has no label is not lost.
    """
    features, classes = view.features, view.head.shape[1]
    scale = view.centring.scale if view.centring else np.ones(features.shape[1])
    mean = features.mean(axis=0)
    scale = scale * (np.linalg.norm((features / scale).std(axis=0)) or 1)
    # The labelled images span all that a fit can change.
    left, lengths, axes = np.linalg.svd((features[rows] - mean) / scale, full_matrices=False)

    def fit(start: Callable[[Integers], Floats], freedom: float, some: Mask) -> Fitted:
        head, known = start(labels[some]), labels[some]
        offsets = logits_of(head, features[rows[some]]) + np.log(class_mix(known, classes))
        change = _regress(np.sqrt(freedom) * (left * lengths)[some], offsets, known)
        weights = np.sqrt(freedom) * (axes.T @ change[:-1]) / scale[:, None]
        head = head + np.vstack([weights, change[-1] - mean @ weights])
        return head, logits_of(head, features[rows])

    found: list[Candidate] = []
    starts: dict[str, Callable[[Integers], Floats]] = {"head": lambda known: view.head}
    if view.centring and len(rows) <= MOST_LABELS:
        found.append(_self_trained(view, view.centring, rows, labels))
    elif view.centring:
        starts["centred head"] = _centred_start(view.centring, features, classes)
    for name, start in starts.items():
        for freedom in _FREEDOMS:
            head, logits = _cross_validated(partial(fit, start, freedom), labels)
            found.append(Candidate(view.named(name), view, head, logits, view.trained))
    return found


def _centred_start(
    centring: Centring, features: Floats, classes: int
) -> Callable[[Integers], Floats]:
    factor = _START_DEVIATION / (float(logits_of(centring.head(features), features).std()) or 1)
    return lambda known: factor * centring.head(features, 1, class_mix(known, classes) / 2)


def _self_trained(view: View, centring: Centring, rows: Integers, labels: Integers) -> Candidate:
    training, classes = SelfTraining(view.features, rows, centring), view.head.shape[1]
    head, logits = _cross_validated(
        lambda some: training.fit(np.flatnonzero(some), labels[some], classes), labels
    )
    return Candidate(view.named("self-trained head"), view, head, logits, preferred=True)


def _cross_validated(fit: Callable[[Mask], Fitted], labels: Integers) -> Fitted:
    """The head from all the labels, and each labelled image's logits from the other folds."""
    head, folds = fit(np.ones(len(labels), bool))[0], _folds(labels)
    logits = np.zeros((len(labels), head.shape[1]))
    for own in (folds == fold for fold in np.unique(folds)):
        logits[own] = fit(~own)[1][: len(labels)][own]
    return head, logits


def choose(
    options: Sequence[Candidate], labels: Integers, scorable: Mask
) -> tuple[Candidate, Mask, Floats]:
    """The one with the least cross-validated loss, the labels that can score it, and their logits.

    Each fold's logits are from the candidate that the other folds choose, so that choosing does not
    flatter the score. A network that learned half of the labels competes on the other half.
    The first option is on the parent's features.
    """
    folds, offsets = _folds(labels), np.log(class_mix(labels, options[0].logits.shape[1]))
    own = np.arange(len(labels)), labels
    losses = np.array([-log_softmax(each.logits + offsets, axis=1)[own] for each in options])
    unseen = np.array([each.view.unseen & scorable for each in options])
    bonus = _PREFERENCE * options[0].view.shifted * np.array([each.preferred for each in options])

    def best(running: Integers, some: Mask) -> int:
        return int(running[(losses[:, some].sum(axis=1) - bonus)[running].argmin()])

    running, scored = np.arange(len(options)), np.asarray(unseen.all(axis=0))
    widest = np.flatnonzero(unseen.sum(axis=1) == unseen.sum(axis=1).max())
    if not scored.any() or best(running, scored) in widest:
        running, scored = widest, np.asarray(unseen[widest].all(axis=0))
    logits = np.zeros_like(options[0].logits)
    for fold in np.unique(folds):
        inside = folds == fold
        logits[inside] = options[best(running, scored & ~inside)].logits[inside]
    return options[best(running, scored)], scored, logits[scored]


def _folds(labels: Integers) -> Integers:
    """Each has the classes in about the same mix."""
    return np.argsort(np.argsort(labels, kind="stable")) % _FOLDS


def _regress(inputs: Floats, offsets: Floats, labels: Integers) -> Floats:
    """Logistic regression on top of the `offsets`, with a standard normal prior on each weight."""
    inputs = np.hstack([inputs, np.ones((len(inputs), 1))])
    shape, own = (inputs.shape[1], offsets.shape[1]), (np.arange(len(labels)), labels)

    def loss(flat: Floats) -> tuple[float, Floats]:
        logits = offsets + inputs @ flat.reshape(shape)
        errors = np.exp(logits := logits - logits.max(axis=1, keepdims=True))
        totals = errors.sum(axis=1, keepdims=True)
        errors /= totals
        errors[own] -= 1
        value = np.log(totals).sum() - logits[own].sum() + flat @ flat / 2
        return float(value), (inputs.T @ errors).ravel() + flat

    start = np.zeros(np.prod(shape))
    return minimize(loss, start, (), "L-BFGS-B", True, options={"ftol": 1e-5}).x.reshape(shape)
