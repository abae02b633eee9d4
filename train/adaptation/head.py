"""Teaching a probe: its head is fitted again, tied to the parent's."""

import time
from copy import deepcopy

import numpy as np
from scipy.special import log_softmax, softmax

from modekit.core.linear import logits_of
from modekit.core.scores import UNLABELLED, Floats, Integers
from modekit.train.adaptation.job import Adapted, Job
from modekit.train.data.examples import RowSource
from modekit.train.data.vectors import Digests
from modekit.train.models.head import head_of, set_head
from modekit.train.probe.features import CachedModel
from modekit.train.probe.folds import sample_rows
from modekit.train.probe.head import Labelled, Regression

_ROUNDS = 3
_STRENGTH = 1e-3
_SOURCE_IMAGES = 1000  # of each


def adapt_head(job: Job, parent: CachedModel) -> Adapted:
    """Each round labels the site with the head of the round before."""
    began, site, sources, card = time.perf_counter(), job.site, job.sources, job.parent.card

    def features(digests: Digests, pixels: RowSource, rows: Integers) -> Floats:
        found = (c.lookup(digests[rows], lambda some: pixels[rows[some]]) for c in parent.caches)
        return np.hstack(list(found))

    known = []
    if sources:
        rows = sample_rows(sources, sources.training, _SOURCE_IMAGES)
        inputs, labels = features(sources.digests, sources.pixels, rows), sources.columns(rows)[0]
        known.append(Labelled(inputs, labels, np.full(len(rows), 1 / len(rows))))
    rows = site.draws()
    inputs = features(site.shard.keys["digest"], site.shard.pixels, rows)
    head = start = head_of(job.parent.method.classifier.head, card.temperature)
    for _ in range(_ROUNDS):
        labels, weights = _answers(job, rows, softmax(logits_of(head, inputs), axis=1))
        parts = [*known, Labelled(inputs, labels, job.options.site_weight * weights / len(rows))]
        data = Labelled(*map(np.concatenate, zip(*(vars(p).values() for p in parts), strict=True)))
        if data.weights.any():
            [head] = Regression(data).path(start, [job.settings.options["strength"] or _STRENGTH])

    method = deepcopy(job.parent.method)
    set_head(method.classifier.head, head, card.temperature)
    losses = -log_softmax(logits_of(head, data.features), axis=1)
    return Adapted(
        method,
        CachedModel(card, parent.caches, method.classifier.head),
        final_loss=float(data.weights @ losses[np.arange(len(losses)), data.labels]),
        seconds_per_step=time.perf_counter() - began,
        steps=1,
    )


def _answers(job: Job, rows: Integers, own: Floats) -> tuple[Integers, Floats]:
    """A label for each image, and its weight: 0 where the answer is unsure."""
    if teaching := job.teaching:
        own = teaching.weight * teaching.answers[rows] + (1 - teaching.weight) * own
    given = job.site.labels[rows]
    sure = (given != UNLABELLED) | (own.max(axis=1) >= job.options.threshold)
    return np.where(given == UNLABELLED, own.argmax(axis=1), given), sure.astype(np.float64)
