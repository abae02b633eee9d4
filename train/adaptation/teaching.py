"""A teacher's answers on the site, and how far they count."""

from dataclasses import dataclass

import numpy as np

from modekit.core.card import Card, TeacherRecord
from modekit.core.console import log
from modekit.core.model import Probabilities
from modekit.core.predictions import Predictions
from modekit.core.scores import error_halvings
from modekit.train.adaptation.site import SiteImages
from modekit.train.data.sources import Sources
from modekit.train.teacher import Teacher

_COMPARED = 1000


@dataclass(frozen=True)
class Teaching:
    """`answers` has a row for each of the site's images. They count by `weight`."""

    record: TeacherRecord
    answers: Probabilities
    weight: float


def consult(
    teacher: Teacher,
    site: SiteImages,
    card: Card,
    sources: Sources | None,
    parent: Predictions | None,
) -> Teaching | None:
    """None for a teacher that makes twice the parent's mistakes on the validation images.

    One that makes half as many counts alone, and an equal one half.
    """
    weight, name = 1.0, teacher.record.name
    if sources and parent:
        own = parent[np.sort(np.random.default_rng(0).permutation(len(parent))[:_COMPARED])]
        images = sources.dataset.where(np.isin(np.arange(len(sources.dataset)), own.rows))
        accuracy = float(
            (teacher.answers(images, card.classes).argmax(axis=1) == own.labels).mean()
        )
        weight = float(np.clip(0.5 + error_halvings(own.accuracy, accuracy, len(own)) / 2, 0, 1))
        found = f"On the sources' validation images {name} has {accuracy:.1%}, and the parent"
        if not weight:
            log.warning("%s %.1f%%. So the teacher is not used", found, 100 * own.accuracy)
            return None
        log.info("%s %.1f%%. Its answers count %.0f%%", found, 100 * own.accuracy, 100 * weight)
    used = np.isin(np.arange(len(site.dataset)), [*site.learned, *site.held_out])
    answers = np.zeros((len(used), len(card.classes)), np.float32)
    answers[used] = teacher.answers(site.dataset.where(used), card.classes)
    return Teaching(teacher.record, answers, weight)
