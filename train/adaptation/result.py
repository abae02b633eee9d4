"""Keeping the adapted model or its parent, and writing down why."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from modekit.core.card import Adaptation
from modekit.core.console import log
from modekit.core.files import replacing, write_text
from modekit.core.loading import to_hex
from modekit.core.profile import with_validation
from modekit.core.run import Run
from modekit.train.adaptation.evidence import AdaptScores, Evidence, harm, unchecked
from modekit.train.adaptation.job import Adapted, Job
from modekit.train.fit.result import TrainResult, store_result
from modekit.train.runs.description import describe
from modekit.train.runs.save import KEPT_WEIGHTS, write_model


@dataclass(frozen=True, kw_only=True, repr=False)
class AdaptResult(TrainResult):
    """The new run. It has no `target_accuracy`, as its site is no longer unseen.

    Attributes:
        validation_accuracy: Of the model that was kept. None without the sources' images.
        before: The parent's scores.
        after: The adapted model's, whether it was kept or not.
        kept: Whose weights the run has.
        notes: Why it kept the parent, and what could not be checked.
    """

    validation_accuracy: float | None  # type: ignore[assignment]
    before: AdaptScores
    after: AdaptScores
    kept: Literal["adapted", "parent"]
    notes: list[str]

    _shown = "run kept validation_accuracy"


def finish(job: Job, adapted: Adapted, before: Evidence, after: Evidence) -> AdaptResult:
    notes = unchecked(after.scores())
    if worse := harm(before, after, job.teacher_weight):
        log.warning("Adapting did harm: %s. The run keeps the parent's weights", worse)
        notes.insert(0, f"Kept the parent, as {worse}.")
        _keep_parent(job)
    else:
        _keep_adapted(job, adapted, after)
    (job.inherited + job.site.lineage(job.parent.card.frame, not worse)).store(job.run)
    validation, card = (before if worse else after).validation, job.parent.card
    result = AdaptResult(
        run=job.run.path,
        validation_accuracy=validation.accuracy if validation else None,
        per_class=validation.per_class(card.classes) if validation else {},
        per_domain=validation.per_domain(list(card.sources)) if validation else {},
        target_accuracy=None,
        final_loss=adapted.final_loss,
        seconds_per_step=adapted.seconds_per_step,
        resumed_from_step=adapted.resumed_from_step,
        steps=adapted.steps,
        kept_step=0 if worse else adapted.steps,
        before=before.scores(),
        after=after.scores(),
        kept="parent" if worse else "adapted",
        notes=notes,
    )
    store_result(job.run, result)
    return result


def _record(job: Job, learned: bool) -> Adaptation:
    site, digests = job.site, job.site.shard.keys["digest"]
    rows = site.labelled(site.learned)[: None if learned else 0], site.sample
    labelled, sample = (tuple(to_hex(digests[own])) for own in rows)
    names = {"parent": job.parent.run.path.name, "site": Path(site.name).resolve().name}
    return Adaptation(**names, labelled=labelled, sample=sample).shortened()


def _keep_adapted(job: Job, adapted: Adapted, after: Evidence) -> None:
    card = adapted.card.model_copy(update={"validation_accuracy": None})
    if after.validation:
        card = with_validation(card, after.validation)
    teachers = (job.teaching.record,) if job.teaching else ()
    own = {"method": job.settings.method, "teachers": teachers, "adapted": (_record(job, True),)}
    own["pretrained"] = ()  # the parent's are inherited
    state = adapted.method.state_dict()
    weights = {name: value for name, value in state.items() if name.startswith(KEPT_WEIGHTS)}
    write_model(job.run, weights, describe(adapted.method), card.model_copy(update=own))


def _keep_parent(job: Job) -> None:
    run, parent, card = job.run, job.parent.run, job.parent.card
    with replacing(run / Run.WEIGHTS) as partial:
        shutil.copyfile(parent / Run.WEIGHTS, partial)
    card = card.model_copy(update={"adapted": (*card.adapted, _record(job, False))})
    write_text(run / Run.CARD, card.model_dump_json())
    own = run.manifest().model_dump(include={"data", "adapt"})
    own["settings"] = job.parent.settings.model_dump(mode="json")  # which may have a new range
    run.write(Run.MANIFEST, parent.manifest().model_copy(update=own))
