"""A teacher's answers on the site, and how far they count."""

from dataclasses import dataclass

import numpy as np

from modekit.core.card import TeacherRecord
from modekit.core.comparison import columns_for, compare, held_out_accuracy, trust
from modekit.core.console import log
from modekit.core.images import Frame
from modekit.core.labelling.scores import SiteScore
from modekit.core.lineage import Lineage
from modekit.core.model import Model, Probabilities
from modekit.core.predictions import predict_rows
from modekit.train.adaptation.site import SiteImages
from modekit.train.adaptation.teacher import Teacher

_COMPARED = 200


@dataclass(frozen=True)
class Teaching:
    """`answers` has a row for each of the site's images. They count by `weight`.

    There is no `record` where they are the parent's own, from a centred head.
    """

    record: TeacherRecord | None
    answers: Probabilities
    weight: float


def consult(
    teacher: Teacher, site: SiteImages, parent: Model, data: str | None, wary: bool = True
) -> Teaching | None:
    """None for a teacher that does not count. If not `wary`, validation alone decides that."""
    card, name = parent.card, teacher.record.name
    columns_for(card.classes, teacher.model.card, f"teacher {name}")
    measured = _accuracy_here(teacher.model, site, card.frame)
    if not (weight := 1 if measured else _weight(teacher, parent, data, wary)):
        return None
    used = np.isin(np.arange(len(site.dataset)), site.rows)
    answers = np.zeros((len(used), len(card.classes)), np.float32)
    answers[used] = teacher.answers(site.dataset.where(used), card.classes)
    if measured:
        own = predict_rows(parent, site.dataset, site.rows[:_COMPARED], "Comparing")
        agreement = float((answers[own.rows].argmax(axis=1) == own.predicted).mean())
        found = f"By this site's labels {name} has {measured:.0%}"
        found += f", and the parent agrees with it on {agreement:.0%}"
        if agreement >= measured:
            log.warning("%s. So the teacher is not used", found)
            return None
        log.info("%s. It supplies all pseudo-labels", found)
    return Teaching(teacher.record, answers, weight)


def _accuracy_here(teacher: Model, site: SiteImages, frame: Frame) -> float | None:
    """For a teacher that was itself adapted to this site, with labels."""
    score, keys = SiteScore.of(teacher.card), site.shard.keys[site.rows]
    here = score and score.interval and Lineage.of(teacher).was_adapted_to(keys, frame)
    return score.accuracy if score and here else None


def _weight(teacher: Teacher, parent: Model, data: str | None, wary: bool) -> float:
    """By its accuracy on held-out sources, and by its mistakes in validation.

    With half of the parent's error rate it counts fully, with the same half, and with twice not.
    """
    name, weight = teacher.record.name, trust(teacher.model) if wary else 1.0
    if not weight:
        held_out = held_out_accuracy(teacher.model)
        log.warning(
            "%s %s on held-out sources, so it may fail at this site too, and is not used. "
            "Adapt it with --labels first, and give that run as the teacher",
            *(name, "was never scored" if held_out is None else f"had only {held_out:.0%}"),
        )
    elif scores := compare(parent, teacher.model, data):
        weight *= float(np.clip(0.5 + scores.halvings / 2, 0, 1))
        found = (
            f"On the sources' {scores.images:,} validation images {name} has "
            f"{scores.other:.1%}, and the parent {scores.accuracy:.1%}"
        )
        if weight:
            log.info("%s. Its weight in the pseudo-labels is %.0f%%", found, 100 * weight)
        else:
            log.warning("%s. So the teacher is not used", found)
    return weight
