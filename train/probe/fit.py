"""From cached features to one calibrated head: the mean of a head for each backbone."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from modekit.core.console import log
from modekit.core.linear import calibrate
from modekit.core.scores import Floats, Integers, group_accuracies
from modekit.train.config.settings import Settings
from modekit.train.data.sources import Sources
from modekit.train.probe.folds import Fold, judging_rows, leave_sources_out, validation_fold
from modekit.train.probe.head import STRENGTHS, Regression, Tuned, tune
from modekit.train.probe.members import Member

_TUNING_IMAGES = 2000  # of each source


@dataclass(frozen=True)
class Probe:
    """`head` is on the members' features side by side, which `features` has for the rows given."""

    head: Floats
    temperature: float
    held_out_accuracy: float | None
    features: Floats


def fit_probe(
    members: Sequence[Member], sources: Sources, rows: Integers, settings: Settings
) -> Probe:
    """The head learns from those of `rows` that do not validate."""
    tuning = judging_rows(sources, rows, _TUNING_IMAGES)
    # A parent has seen the sources, so leaving one out would flatter it.
    from_parent = members[0].parent is not None
    folds = (
        [validation_fold(sources, tuning)] if from_parent else leave_sources_out(sources, tuning)
    )
    features, heads, tuned = [], [], []
    for member in members:
        features.append(member.features(sources, rows))
        tuned.append(best := tune_member(member, sources, tuning, folds, settings))
        training = np.flatnonzero(np.isin(rows, sources.training))
        data = member.labelled(features[-1][training], sources, rows[training], settings)
        path = [strength for strength in STRENGTHS[::2] if strength > best.strength]
        *_, head = Regression(data).path(best.start, [*path, best.strength])
        heads.append(member.on_features(head) / best.temperature / len(members))
    logits, labels = mean_logits(tuned), [sources.dataset.labels[tuning[f.judged]] for f in folds]
    return Probe(
        head=np.vstack([*(head[:-1] for head in heads), sum(head[-1] for head in heads)]),
        temperature=calibrate(logits, labels)[0],
        held_out_accuracy=fmean(accuracies(logits, labels)) if folds[0].held_out else None,
        features=np.hstack(features) if len(features) > 1 else features[0],
    )


def tune_member(
    member: Member, sources: Sources, rows: Integers, folds: Sequence[Fold], settings: Settings
) -> Tuned:
    data = member.labelled(member.features(sources, rows), sources, rows, settings)
    starts = member.starts(data, len(sources.dataset.classes), settings.options["names"])
    given = settings.options["strength"]
    best = tune(data, folds, starts, [given] if given else STRENGTHS)
    log.info(
        "The head on %s is regularised towards %s, with a strength of %.1g, as chosen on %s",
        *(member.cache.name, best.start_name, best.strength),
        "sources left out in turn" if folds[0].held_out else "the validation images",
    )
    return best


def mean_logits(tuned: Sequence[Tuned]) -> list[Floats]:
    return [np.mean(fold, axis=0) for fold in zip(*(each.logits for each in tuned), strict=True)]


def accuracies(logits: Sequence[Floats], labels: Sequence[Integers]) -> list[float]:
    """Balanced, since a source's mix of classes says nothing of a new site's."""
    pairs = zip(logits, labels, strict=True)
    return [float(group_accuracies(z.argmax(axis=1) == y, y).mean()) for z, y in pairs]
