"""A teacher's answers on the site, and how far they count."""

from dataclasses import dataclass

import numpy as np

from modekit.core.card import TeacherRecord
from modekit.core.comparison import columns_for, compare
from modekit.core.console import log
from modekit.core.model import Model, Probabilities
from modekit.train.adaptation.site import SiteImages
from modekit.train.teacher import Teacher


@dataclass(frozen=True)
class Teaching:
    """`answers` has a row for each of the site's images. They count by `weight`."""

    record: TeacherRecord
    answers: Probabilities
    weight: float


def consult(teacher: Teacher, site: SiteImages, parent: Model, data: str | None) -> Teaching | None:
    """None for a teacher that makes twice the parent's mistakes on the sources.

    One that makes half as many counts alone, and an equal one half.
    """
    weight, card = 1.0, parent.card
    columns_for(card.classes, teacher.model.card, f"teacher {teacher.record.name}")
    if scores := compare(parent, teacher.model, data):
        weight = float(np.clip(0.5 + scores.halvings / 2, 0, 1))
        found = (
            f"On the sources' {scores.images:,} validation images {teacher.record.name} has "
            f"{scores.other:.1%}, and the parent {scores.accuracy:.1%}"
        )
        if not weight:
            log.warning("%s. So the teacher is not used", found)
            return None
        log.info("%s. Its answers count %.0f%%", found, 100 * weight)
    used = np.isin(np.arange(len(site.dataset)), [*site.learned, *site.held_out])
    answers = np.zeros((len(used), len(card.classes)), np.float32)
    answers[used] = teacher.answers(site.dataset.where(used), card.classes)
    return Teaching(teacher.record, answers, weight)
