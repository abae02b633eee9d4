"""All that a diagnosis reads: the site, any baseline, the referee's answers and the labels."""

from dataclasses import replace

import numpy as np

from modekit.core.data.site import Site, open_site
from modekit.core.files import StrPath
from modekit.core.labelling.read import read_labels
from modekit.core.loading import decode
from modekit.core.model import Model
from modekit.core.run import source_paths
from modekit.core.scores import Floats
from modekit.core.signature import signatures
from modekit.theory.diagnosis.advice import advise
from modekit.theory.diagnosis.assess import assess
from modekit.theory.diagnosis.changes import typical
from modekit.theory.diagnosis.labels import measure_labels
from modekit.theory.diagnosis.observation import Observation, lacking_range, observe
from modekit.theory.diagnosis.referee import ask, require_same_classes, weigh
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
        require_same_classes(card, referee.card)
    given = None if labels is None else read_labels(labels, site, card.classes)
    sites = (
        [site]
        if baseline is None
        else [site, open_site(baseline, card.classes, seed, site.reading)]
    )
    seen, *accepted = observed = [observe(model, each) for each in sites]
    opinions: tuple[Floats, ...] = ()
    judge, agrees, labelled, notes = None, None, None, list[str]()
    if referee:
        pairs = zip(sites, observed, strict=True)
        opinions = tuple(ask(referee, card, at.dataset, own.predictions) for at, own in pairs)
        judge, notes = weigh(model, referee, opinions[0], seen.predictions, site.data)
        agrees = opinions[0].argmax(axis=1) == seen.predictions.predicted if judge.weight else None
    if given:
        labelled, doubts = measure_labels(model, site, seen, given, agrees)
        notes += doubts
    if seen.learned.any():
        notes.append(
            f"The model was trained or validated on {seen.learned.sum()} of the "
            f"{len(seen.paths)} sampled images. No measured accuracy includes them."
        )
    if seen.adapted:
        notes.append(
            "The model was adapted to this site, so these are not the figures of an unseen domain. "
            "Adapting raises the confidence, which flatters an estimate without labels."
        )
    found = assess(card, seen, next(iter(accepted), None), seed, judge, opinions, labelled)
    usual = _typical(accepted[0]) if accepted else _typical_of_source(model, found.nearest)
    found = replace(
        found,
        notes=found.notes + notes,
        adapted=seen.adapted,
        typical_images=(_typical(seen), usual),
    )
    return replace(
        found, advice=advise(found, model, referee, labels, seed, site, lacking_range(seen, card))
    )


def _typical(seen: Observation) -> list[str]:
    return [seen.paths[row] for row in typical(seen.signatures, _SHOWN)]


def _typical_of_source(model: Model, source: str) -> list[str]:
    """None where its images are not at hand, as with an ONNX file."""
    batch = decode(source_paths(model, source, _SHOWN_AMONG), model.card.frame)
    if not len(batch.images):
        return []
    paths = np.array(batch.paths)[batch.readable]
    return list(paths[typical(signatures(batch.images), _SHOWN)].tolist())
