"""All that a diagnosis reads: the site, any baseline, the referee's answers and the labels."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from modekit.core.data.site import Site, open_site
from modekit.core.files import StrPath
from modekit.core.labelling.read import read_labels
from modekit.core.loading import decode
from modekit.core.model import Model
from modekit.core.run import source_paths
from modekit.core.signature import signatures
from modekit.theory.diagnosis.advice import advise
from modekit.theory.diagnosis.assess import assess
from modekit.theory.diagnosis.changes import typical
from modekit.theory.diagnosis.labels import measure_labels
from modekit.theory.diagnosis.observation import Observation, observe
from modekit.theory.diagnosis.referee import Opinion, ask, columns_for, weigh
from modekit.theory.diagnosis.results import Assessment

_SHOWN, _SHOWN_AMONG = 6, 48


def assess_site(
    model: Model,
    site: Site,
    baseline: StrPath | None,
    seed: int,
    referee: Model | None = None,
    labels: StrPath | None = None,
) -> Assessment:
    card = model.card
    if referee:
        columns_for(card, referee.card)
    given = None if labels is None else read_labels(labels, site, card.classes)
    sites = [site] if baseline is None else [site, open_site(baseline, card.classes, seed)]
    seen, *accepted = observed = [observe(model, each) for each in sites]
    opinions: tuple[Opinion, ...] = ()
    if referee:
        pairs = zip(sites, observed, strict=True)
        opinions = tuple(ask(referee, card, at.dataset, own.predictions) for at, own in pairs)

    labelled, notes = None, list[str]()
    if given:
        agrees = None
        if opinions and weigh(card, opinions[0], seen.predictions)[0].weight:
            agrees = opinions[0].probabilities.argmax(axis=1) == seen.predictions.predicted
        labelled, notes = measure_labels(model, site, seen, given, agrees)
    if adapted := Path(site.name).resolve().name in card.adapted_to:
        notes.append(
            "The model was adapted to this site, so these are not the figures of an unseen domain. "
            "Adapting raises the confidence, which flatters an estimate without labels."
        )
    found = assess(card, seen, next(iter(accepted), None), seed, opinions, labelled)
    usual = _typical(accepted[0]) if accepted else _typical_of_source(model, found.nearest)
    found = replace(
        found, notes=found.notes + notes, adapted=adapted, typical_images=(_typical(seen), usual)
    )
    return replace(found, advice=advise(found, model, referee, labels, seed))


def _typical(seen: Observation) -> list[str]:
    return [seen.paths[row] for row in typical(seen.signatures, _SHOWN)]


def _typical_of_source(model: Model, source: str) -> list[str]:
    """None where its images are not at hand, as with an ONNX file."""
    batch = decode(source_paths(model, source, _SHOWN_AMONG), model.card.frame)
    if not len(batch.images):
        return []
    paths = np.array(batch.paths)[batch.readable]
    return list(paths[typical(signatures(batch.images), _SHOWN)].tolist())
