"""Keeping the adapted model or its parent, and writing down why."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from safetensors import safe_open
from safetensors.torch import load_file
from scipy.special import log_softmax, softmax

from modekit.core.card import Adaptation, Card, Packed, SiteRecord
from modekit.core.files import replacing, write_text
from modekit.core.labelling.scores import SiteScore, interval_with
from modekit.core.lineage import Lineage
from modekit.core.linear import logits_of
from modekit.core.loading import to_hex
from modekit.core.profile import with_validation
from modekit.core.run import Run
from modekit.core.scores import Floats, Integers, class_scores
from modekit.core.signature import signatures
from modekit.core.site_predictions import SitePredictions
from modekit.train.adaptation.evidence import AdaptScores, Evidence, gather
from modekit.train.adaptation.job import Job
from modekit.train.adaptation.portfolio import PARENT, TRAINED, Outcome, Portfolio
from modekit.train.engine.state import save_tensors
from modekit.train.fit.result import TrainResult, store_result
from modekit.train.models.head import set_head
from modekit.train.runs.description import describe
from modekit.train.runs.save import KEPT_WEIGHTS, write_model

_SIGNATURES = 300


@dataclass(frozen=True, kw_only=True, repr=False)
class AdaptResult(TrainResult):
    """The new run. It has no `target_accuracy`, as its site is no longer unseen.

    Attributes:
        validation_accuracy: Of the model that was kept. None without the sources' images.
        before: The parent's scores.
        after: Those of the model that was kept, or of a trained network that did harm.
        kept: Whose weights the run has.
        notes: Why it kept the parent, and what could not be checked.
        remedy: What was done, such as `centred head`, `normalised, head` or `trained`.
        candidates: With labels, the cross-validated accuracy of each remedy that was tried.
        in_doubt: Unless labels show that the model is about as good as at its sources.
    """

    validation_accuracy: float | None  # type: ignore[assignment]
    before: AdaptScores
    after: AdaptScores
    kept: Literal["adapted", "parent"]
    notes: list[str]
    remedy: str = TRAINED
    candidates: dict[str, float] = field(default_factory=dict)
    in_doubt: bool = True

    _shown = "run kept validation_accuracy"


def finish(portfolio: Portfolio, outcome: Outcome, seconds: float) -> AdaptResult:
    job, network, before = portfolio.job, outcome.network, portfolio.before
    site, card, kept = job.site, network.model.card, outcome.name != PARENT
    old, new = portfolio.parent.logits, network.logits
    if outcome.head is not None:
        set_head(network.method.classifier.head, outcome.head, card.temperature)
        new = logits_of(outcome.head, network.view.features)
    shown, scored = outcome.refused or network, outcome.scored
    after = before if not (kept or outcome.refused) else gather(shown.model, job)
    logits = new[scored] if outcome.logits is None else outcome.logits
    if outcome.refused:
        unlearned = scored[np.isin(site.rows[scored], site.held_out)]
        scores = [
            _scores(job, before, old, unlearned),
            _scores(job, after, shown.logits, unlearned),
        ]
    else:
        scores = [
            _scores(job, before, old, scored),
            _scores(job, after, new, scored, logits if outcome.learned_all else None),
        ]

    learned = site.labelled(site.rows if outcome.learned_all else site.learned)[
        : None if kept else 0
    ]
    record = _site_record(job, new, scored, logits)
    record = record.model_copy(update={"out_of_fold": outcome.learned_all})
    if kept and after.validation:
        card = with_validation(card, after.validation)
    elif kept:
        card = card.model_copy(update={"validation_accuracy": None})
    elif not len(scored) and _was_adapted_here(job):
        record = card.site or record
    card = card.model_copy(update={"site": record})
    _write(job, outcome, card, _adaptation(job, learned))
    lineage = job.inherited if network.training and job.teaching else Lineage.of(job.parent)
    (lineage + site.lineage(card.frame, learned)).store(job.run)
    if (centring := network.view.centring) and not network.training:
        centring.sources.store(job.run)
    labels = site.labels[site.rows[scored]]
    if len(scored):
        SitePredictions(
            site=record.name,
            ids=to_hex(site.shard.keys["id"][site.rows[scored]]),
            labels=labels.tolist(),
            probabilities=Packed.of(softmax(logits, axis=1), "<f4"),
            out_of_fold=outcome.learned_all,
            random=record.random,
        ).store(job.run)

    validation, score = (after if kept else before).validation, SiteScore.of(card)
    training, losses = shown.training, -log_softmax(logits, axis=1)[np.arange(len(labels)), labels]
    steps = training.steps if training else 1
    result = AdaptResult(
        run=job.run.path,
        validation_accuracy=validation.accuracy if validation else None,
        per_class=validation.per_class(card.classes) if validation else {},
        per_domain=validation.per_domain(list(card.sources)) if validation else {},
        target_accuracy=None,
        final_loss=training.final_loss if training else float(losses.sum() / max(1, len(losses))),
        seconds_per_step=training.seconds_per_step if training else seconds,
        resumed_from_step=training.resumed_from_step if training else 0,
        steps=steps,
        kept_step=steps * kept,
        before=scores[0],
        after=scores[1],
        kept="adapted" if kept else "parent",
        notes=[*outcome.notes, *_unchecked(job, scores[1])],
        remedy=outcome.name,
        candidates=outcome.accuracies,
        in_doubt=not score or score.in_doubt,
    )
    store_result(job.run, result)
    return result


def _scores(
    job: Job, found: Evidence, everywhere: Floats, scored: Integers, logits: Floats | None = None
) -> AdaptScores:
    """`everywhere` are the logits for all of the site's rows, and `logits` are out of fold."""
    site, classes = job.site, job.parent.card.classes
    predicted = (everywhere[scored] if logits is None else logits).argmax(axis=1)
    labels, count = site.labels[site.rows[scored]], len(scored)
    hits, random = int((predicted == labels).sum()), count and site.drawn.any()
    shares = np.bincount(everywhere.argmax(axis=1), minlength=len(classes)) / len(everywhere)
    return AdaptScores(
        source_accuracy=found.validation.accuracy if found.validation else None,
        site_accuracy=hits / count if count else None,
        site_interval=interval_with(hits, count, site.skipped, logits is not None)
        if random
        else None,
        site_labels=count,
        teacher_agreement=float(found.agrees.mean()) if len(found.agrees) else None,
        per_class=class_scores(predicted, labels, classes) if count else {},
        predicted=dict(zip(classes, shares.tolist(), strict=True)),
    )


def _unchecked(job: Job, scores: AdaptScores) -> list[str]:
    notes = []
    if not len(job.site.labelled(job.site.rows)):
        notes.append("Without --labels, the accuracy at the site was not checked.")
    elif not scores.site_labels:
        notes.append("The parent has learned all of the labels, so they check nothing.")
    elif scores.site_interval is None:
        notes.append("The labels give no interval: 'modekit label' did not draw them at random.")
    if scores.source_accuracy is None:
        notes.append("Without the sources' images, the accuracy on the sources was not checked.")
    return notes


def _was_adapted_here(job: Job) -> bool:
    return Lineage.of(job.parent).was_adapted_to(job.site.shard.keys, job.parent.card.frame)


def _site_record(job: Job, everywhere: Floats, scored: Integers, logits: Floats) -> SiteRecord:
    site, card = job.site, job.parent.card
    return SiteRecord(
        name=Path(site.name).resolve().name,
        signatures=Packed.of(signatures(site.shard.pixels[site.rows[:_SIGNATURES]]), "<f2"),
        counts=np.bincount(everywhere.argmax(axis=1), minlength=len(card.classes)).tolist(),
        source_accuracy=card.site.source_accuracy if card.site else card.validation_accuracy,
        labels=site.labels[site.rows[scored]].tolist(),
        predicted=logits.argmax(axis=1).tolist(),
        skipped=site.skipped,
        random=bool(len(scored) and site.drawn.any()),
    )


def _adaptation(job: Job, learned: Integers) -> Adaptation:
    site, digests = job.site, job.site.shard.keys["digest"]
    labelled, sample = (tuple(to_hex(digests[own])) for own in (learned, site.sample))
    names = {"parent": job.parent.run.path.name, "site": Path(site.name).resolve().name}
    return Adaptation(**names, labelled=labelled, sample=sample).shortened()


def _write(job: Job, outcome: Outcome, card: Card, adaptation: Adaptation) -> None:
    """Unless it was trained, the run is described as its parent is."""
    run, parent, method = job.run, job.parent.run, outcome.network.method
    state = method.state_dict()
    if outcome.network.training:
        teachers = (job.teaching.record,) if job.teaching and job.teaching.record else ()
        own = {"method": job.settings.method, "teachers": teachers, "adapted": (adaptation,)}
        own["pretrained"] = ()  # the parent's are inherited
        weights = {name: value for name, value in state.items() if name.startswith(KEPT_WEIGHTS)}
        write_model(run, weights, describe(method), card.model_copy(update=own))
        return
    if outcome.name == PARENT:
        with replacing(run / Run.WEIGHTS) as partial:
            shutil.copyfile(parent / Run.WEIGHTS, partial)
    else:
        with safe_open(parent / Run.WEIGHTS, "pt") as file:
            note = json.loads((file.metadata() or {}).get("modekit", "null"))
        save_tensors(run / Run.WEIGHTS, load_file(parent / Run.WEIGHTS) | state, note)
        card = card.model_copy(update={"restyled": {}})
    card = card.model_copy(update={"adapted": (*card.adapted, adaptation)})
    write_text(run / Run.CARD, card.model_dump_json())
    manifest = run.manifest().model_dump(include={"data", "adapt"})
    manifest["settings"] = job.parent.settings.model_dump(mode="json")  # may have a new range
    run.write(Run.MANIFEST, parent.manifest().model_copy(update=manifest))
