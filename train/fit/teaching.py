"""`--teacher`: the training examples, with the teacher's answer for each."""

from dataclasses import replace

import torch

from modekit.core.card import TeacherRecord
from modekit.core.console import log
from modekit.core.data.names import domain_key
from modekit.train.config.settings import Settings
from modekit.train.data.cache import cache_folder
from modekit.train.data.examples import TEACHER, Examples
from modekit.train.data.sources import Sources
from modekit.train.teacher import open_teacher


def training_examples(
    settings: Settings, sources: Sources, device: torch.device
) -> tuple[Examples, TeacherRecord | None]:
    """The teacher's network is released before the student's is built."""
    examples, dataset = sources.examples(sources.training), sources.dataset
    if not settings.teacher:
        return examples, None
    teacher = open_teacher(settings.teacher, cache_folder(settings.data.cache), device)
    record = teacher.record
    if settings.target and domain_key(settings.target) in map(domain_key, record.sources):
        log.warning(
            "The teacher was trained on the target, %s, which flatters this run's accuracy there. "
            "Train it with the same --target",
            settings.target,
        )
    answers = teacher.answers(dataset, dataset.classes)
    log.info(
        "Teacher: %s, %s on %s. It agrees with %.1f%% of the sources' labels",
        *(record.name, record.method, record.backbone),
        100 * (answers.argmax(axis=1) == dataset.labels).mean(),
    )
    return replace(examples, cached={TEACHER: answers}), record
