"""All that a diagnosis reads: the site, any baseline, the referee's answers and the labels."""

from dataclasses import replace

import numpy as np

from modekit.core.centring import Centring, source_features
from modekit.core.comparison import columns_for, held_out_accuracy
from modekit.core.data.site import Site, open_site, require_enough
from modekit.core.files import StrPath
from modekit.core.labelling.read import read_labels
from modekit.core.loading import decode
from modekit.core.model import Model
from modekit.core.run import source_paths
from modekit.core.signature import signatures
from modekit.theory.diagnosis.advice import advise
from modekit.theory.diagnosis.assess import Known, assess
from modekit.theory.diagnosis.changes import typical
from modekit.theory.diagnosis.estimators import Calibration
from modekit.theory.diagnosis.history import append_check, read_history, usual_counts
from modekit.theory.diagnosis.labels import measure_labels
from modekit.theory.diagnosis.observation import Observation, lacking_range, observe
from modekit.theory.diagnosis.referee import ask, require_same_classes, weigh
from modekit.theory.diagnosis.references import LEAST_IMAGES
from modekit.theory.diagnosis.results import Assessment
from modekit.theory.diagnosis.second_opinion import SecondOpinion

_SHOWN, _SHOWN_AMONG = 6, 48


def assess_site(
    model: Model,
    site: Site,
    baseline: StrPath | None,
    seed: int,
    referee: Model | None = None,
    labels: StrPath | None = None,
    history: StrPath | None = None,
) -> Assessment:
    card, notes = model.card, list[str]()
    if referee:
        require_same_classes(card, referee.card)
    earlier = [] if history is None else read_history(history, card)
    given = None if labels is None else read_labels(labels, site, card.classes)
    sites = [site]
    sites += [] if baseline is None else [open_site(baseline, card.classes, seed, site.reading)]
    seen = observe(model, site, given.rows if given else None)
    accepted = [observe(model, each) for each in sites[1:]]
    for each in accepted:
        count = len(each.paths)
        require_enough(count, LEAST_IMAGES, f"The baseline has {count} images that can be read")
    known = Known(_centring(model, site), held_out_accuracy(model), usual=usual_counts(earlier))
    agrees = None
    if referee:
        known, notes = _with_referee(known, model, referee, sites, [seen, *accepted])
        if known.referee and known.referee.weight:
            agrees = known.opinions[0].argmax(axis=1) == seen.predictions.predicted
    if given:
        measured, doubts = measure_labels(card, seen, given, agrees)
        known, notes = replace(known, labels=measured), notes + doubts
    found = assess(card, seen, next(iter(accepted), None), seed, known)
    if seen.learned.any() and not (found.labels and found.labels.learned):
        notes.append(
            f"The model was trained or validated on {seen.learned.sum()} of the "
            f"{len(seen.paths)} sampled images. No measured accuracy includes them."
        )
    if seen.adapted:
        notes.append(
            "The model was adapted to this site, so these are not the figures of an unseen domain."
            + " After adapting, an estimate without labels is too high."
            * (found.estimated_from != "labels")
        )
    usual = _typical(accepted[0]) if accepted else _typical_of_source(model, found.nearest)
    found = replace(
        found,
        notes=found.notes + notes,
        adapted=seen.adapted,
        typical_images=(_typical(seen), usual),
    )
    if history is not None:
        check = append_check(history, card, found, watched=bool(accepted or known.usual))
        found = replace(found, history=[*earlier, check])
    return replace(
        found, advice=advise(found, model, referee, labels, seed, site, lacking_range(seen, card))
    )


def _centring(model: Model, site: Site) -> Centring | None:
    features = source_features(model, site.data)
    return Centring(features, len(model.card.classes)) if features else None


def _with_referee(
    known: Known, model: Model, referee: Model, sites: list[Site], observed: list[Observation]
) -> tuple[Known, list[str]]:
    pairs, site = zip(sites, observed, strict=True), sites[0]
    answers = [ask(referee, at.dataset, own.predictions) for at, own in pairs]
    columns = columns_for(model.card.classes, referee.card, "referee")
    opinions = tuple(each.probabilities[:, columns] for each in answers)
    judge, notes = weigh(model, referee, opinions[0], observed[0].predictions, site.data)
    second = None
    if judge.weight < 1 and any(source.validation for source in referee.card.sources.values()):
        own = SecondOpinion.of(answers[0], Calibration.of(referee.card), _centring(referee, site))
        second = SecondOpinion(own.centred[:, columns], own.plain[:, columns])
    return replace(known, referee=judge, opinions=opinions, second=second), notes


def _typical(seen: Observation) -> list[str]:
    return [seen.paths[row] for row in typical(seen.signatures, _SHOWN)]


def _typical_of_source(model: Model, source: str) -> list[str]:
    """None where its images are not at hand, as with an ONNX file."""
    batch = decode(source_paths(model, source, _SHOWN_AMONG), model.card.frame)
    if not len(batch.images):
        return []
    paths = np.array(batch.paths)[batch.readable]
    return list(paths[typical(signatures(batch.images), _SHOWN)].tolist())
