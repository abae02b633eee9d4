"""Which remedies are tried, and which one the run keeps."""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import softmax

from modekit.core.centring import Centring, SourceFeatures
from modekit.core.comparison import trust
from modekit.core.console import log
from modekit.core.lineage import Lineage
from modekit.core.linear import logits_of
from modekit.core.model import Model
from modekit.core.scores import Floats, Integers
from modekit.train.adaptation import evidence, refit
from modekit.train.adaptation.head import adapt_head
from modekit.train.adaptation.job import Adapted, Job
from modekit.train.adaptation.network import adapt_network
from modekit.train.adaptation.refit import Candidate, View
from modekit.train.adaptation.teaching import Teaching
from modekit.train.adaptation.views import (
    MEASURED_IMAGES,
    normalised,
    site_features,
    suits_centring,
)
from modekit.train.engine.method import Method
from modekit.train.models.head import head_of
from modekit.train.probe.features import CachedModel
from modekit.train.runs.features import encode_sources
from modekit.train.runs.images import RunImages

PARENT, TRAINED = "parent", "trained"

_LEAST_LABELS_TO_TRAIN, _LARGE_LOSS = 40, 0.2


@dataclass(frozen=True)
class Network:
    """`model` runs the `method`. `training` is None unless it was trained at the site."""

    method: Method
    model: Model
    view: View
    training: Adapted | None = None

    @property
    def logits(self) -> Floats:
        return logits_of(self.view.head, self.view.features)


@dataclass(frozen=True)
class Outcome:
    """What the run keeps: a network, with a new `head` or its own.

    `scored` are positions among the site's `rows`, and `logits` are for those, from models that did
    not learn their labels. `accuracies` has each candidate's on the labels. `refused` is a network
    that did harm, and `learned_all` says whether the head learned every label.
    """

    name: str
    network: Network
    head: Floats | None = None
    scored: Integers = field(default_factory=lambda: np.zeros(0, np.int64))
    logits: Floats | None = None
    accuracies: dict[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    refused: Network | None = None
    learned_all: bool = False


class Portfolio:
    def __init__(self, job: Job, model: Model, sources: SourceFeatures | None) -> None:
        """`model` is the parent, on cached features if it is a probe."""
        self.job, site, card = job, job.site, job.parent.card
        self._labelled = np.flatnonzero(np.isin(site.rows, site.labelled(site.rows)))
        rows = site.rows[self._labelled]
        self._labels, drawn = site.labels[rows], site.drawn[rows]
        self._scorable = drawn if drawn.any() else ~drawn
        self._held_out = np.isin(rows, site.held_out)
        unseen = ~Lineage.of(job.parent).has_seen(site.shard.keys[rows], card.frame)
        centring = Centring(sources, len(card.classes)) if sources else None
        head = head_of(job.parent.method.classifier.head, card.temperature)
        view = View("", site_features(model, site), head, centring, unseen)
        self.parent, self.before = (
            Network(job.parent.method, model, view),
            evidence.gather(model, job),
        )

    def outcome(self) -> Outcome:
        if not self.job.portfolio:
            return self._trained_alone(self.job)
        return self._with_labels() if len(self._labels) else self._without_labels()

    def _with_labels(self) -> Outcome:
        job, networks, notes = self.job, [self.parent, *self._normalised()], list[str]()
        rows, labels, own = self._labelled, self._labels, self.parent.view
        options = [c for each in networks for c in refit.candidates(each.view, rows, labels)]
        options.append(Candidate(PARENT, own, own.head, self.parent.logits[rows]))
        chosen, scored, logits = refit.choose(options, labels, self._scorable)
        right, validation = logits.argmax(axis=1) == labels[scored], self.before.validation
        enough = validation.accuracy - _LARGE_LOSS if validation else 0
        if self._trains(len(right) >= _LEAST_LABELS_TO_TRAIN and bool(right.mean() < enough)):
            trained, harm = self._train(job)
            if harm:
                notes.append(f"The trained network was left out, as {harm}.")
            else:
                networks.append(trained)
                options += refit.candidates(trained.view, rows, labels)
                chosen, scored, logits = refit.choose(options, labels, self._scorable)
        accuracies: dict[str, float] = {}
        for each in options:
            if (some := each.view.unseen & self._scorable).any():
                accuracy = float((each.logits.argmax(axis=1) == labels)[some].mean())
                accuracies[each.name] = max(accuracy, accuracies.get(each.name, 0))
        network = next(each for each in networks if each.view is chosen.view)
        if chosen.name == PARENT:
            notes.insert(0, "Kept the parent, as nothing did better on the labels.")
            return replace(self._parent(notes), accuracies=accuracies)
        found = chosen.head, rows[scored], logits, accuracies, tuple(notes)
        return Outcome(chosen.name, network, *found, learned_all=True)

    def _without_labels(self) -> Outcome:
        job, view = self.job, self.parent.view
        if job.parent.card.site and job.parent.card.site.labels:
            why: str | None = "it has learned a site's labels, which centring would undo"
        elif trust(job.parent) == 1:
            why = "it is so accurate on held-out sources that only labels can show a gain"
        else:
            accuracy = job.parent.card.validation_accuracy
            why = refit.why_not_centre(view, accuracy, suits_centring(job.parent))
        safe = self._parent([f"Kept the parent, as {why}."])
        if why is None and view.centring:
            head = view.centring.head(view.features, refit.SHARE)
            safe = Outcome("centred head", self.parent, head)
            if why := self._loses(logits := logits_of(head, view.features)):
                safe = self._parent([f"Kept the parent, as with a centred head {why}."])
            else:
                job = self._taught_also(softmax(logits, axis=1))
        if not self._trains(False):
            return safe
        trained = self._trained_alone(job)
        if trained.name != PARENT or safe.name == PARENT:
            return trained
        note = trained.notes[0].replace("Kept the parent", "The trained network was left out")
        return replace(safe, notes=(note,))

    def _trains(self, by_default: bool) -> bool:
        """A probe has no network to train, so only a teacher gives its head something to learn."""
        job = self.job
        if isinstance(self.parent.model, CachedModel):
            return job.trains is not False and job.teaching is not None
        return (by_default or job.teaching is not None) if job.trains is None else job.trains

    def _taught_also(self, probabilities: Floats) -> Job:
        """These stand in for the network's own predictions, which drift while it trains."""
        job, weight = self.job, self.job.teacher_weight
        answers = np.zeros((len(job.site.dataset), probabilities.shape[1]), np.float32)
        answers[job.site.rows] = (1 - weight) * probabilities
        answers += weight * job.teaching.answers if job.teaching else 0
        record = job.teaching.record if job.teaching else None
        return replace(job, teaching=Teaching(record, answers, 1))

    def _trained_alone(self, job: Job) -> Outcome:
        trained, harm = self._train(job)
        if harm := harm or (None if len(self._labels) else self._loses(trained.logits)):
            log.warning("Fine-tuning made it worse: %s", harm)
            return replace(self._parent([f"Kept the parent, as {harm}."]), refused=trained)
        scored = self._labelled[trained.view.unseen & self._scorable]
        return Outcome(TRAINED, trained, None, scored, trained.logits[scored])

    def _train(self, job: Job) -> tuple[Network, str | None]:
        """It learns half of any labels, so that the others can judge it."""
        own, card = self.parent.model, job.parent.card
        before = self.before if job is self.job else evidence.gather(own, job)
        if isinstance(own, CachedModel):
            done, centring = adapt_head(job, own), None
        else:
            done, centring = adapt_network(job), None
            images = RunImages(job.run, card.frame)
            if len(self._labels) and job.portfolio and images.present:
                centring = Centring(encode_sources(done.model, images), len(card.classes))
        head = head_of(done.method.classifier.head, done.card.temperature)
        features = site_features(done.model, job.site)
        view = View(TRAINED, features, head, centring, self._held_out, trained=True)
        after = evidence.gather(done.model, job)
        harm = evidence.harm(before, after, job.teacher_weight)
        return Network(done.method, done.model, view, done), harm

    def _normalised(self) -> list[Network]:
        """Its features of the site are like the parent's of the sources, so it shares those."""
        own, site, sources = self.parent, self.job.site, self.job.sources
        if isinstance(own.model, CachedModel) or sources is None:
            return []
        rows = np.random.default_rng(0).permutation(sources.training)[:MEASURED_IMAGES]
        samples = site.shard.pixels[site.rows[:MEASURED_IMAGES]], sources.pixels[rows]
        if not (model := normalised(self.job.parent, *samples)):
            return []
        features = site_features(model, self.job.site)
        return [
            Network(model.method, model, replace(own.view, name="normalised", features=features))
        ]

    def _loses(self, logits: Floats) -> str | None:
        classes = self.job.parent.card.classes
        lost = refit.lost_class(
            self.parent.logits.argmax(axis=1), logits.argmax(axis=1), len(classes)
        )
        return None if lost is None else f"it would almost never predict {classes[lost]}"

    def _parent(self, notes: list[str]) -> Outcome:
        scored = self._labelled[self.parent.view.unseen & self._scorable]
        logits = self.parent.logits[scored]
        return Outcome(PARENT, self.parent, None, scored, logits, notes=tuple(notes))
