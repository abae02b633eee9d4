"""From a sample of a site to its distances, its estimated accuracy and its verdict."""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from modekit.core.card import Card
from modekit.core.errors import InputError, listing
from modekit.core.files import StrPath
from modekit.core.model import Model
from modekit.core.predictions import Predictions
from modekit.core.scores import Floats, wilson_interval
from modekit.theory import transport
from modekit.theory.diagnosis.estimators import ESTIMATORS, Calibration, Sample, unpack
from modekit.theory.diagnosis.results import Assessment, Check, Outlier
from modekit.theory.diagnosis.site import Observation, Site, observe, open_site
from modekit.theory.diagnosis.verdict import Evidence, judge
from modekit.theory.transport import SourceDistance

# Both come from benchmarks/estimators.py: the estimator that erred least, and the error that
# nine in ten of its estimates stayed within, rounded up.
_ESTIMATOR = ESTIMATORS["gated-cot"]
_ERROR = 0.15

_LEAST_SOURCE_IMAGES = 20
_RESAMPLES = 20
_OUTLIERS = 12
_MOVED_MIX = 0.2


@dataclass(frozen=True)
class _Reference:
    signatures: Floats
    sample: Sample
    weight: float


def assess_site(model: Model, site: Site, baseline: StrPath | None, seed: int) -> Assessment:
    accepted = None
    if baseline is not None:
        accepted = observe(model, open_site(baseline, model.card.classes, seed))
    return assess(model.card, observe(model, site), accepted, seed)


def assess(card: Card, seen: Observation, baseline: Observation | None, seed: int) -> Assessment:
    if not any(source.validation for source in card.sources.values()):
        raise InputError(
            "The model's card does not describe its sources, so there is nothing to compare a "
            "site with. Export it again from its run."
        )
    calibration = Calibration.of(card)
    notes = []
    if baseline is None:
        references = _sources(card, calibration)
        if few := [name for name in card.sources if name not in references]:
            notes.append(f"Too small to compare with: {listing(few)}.")
    else:
        accepted = calibration.sample(baseline.predictions.probabilities, baseline.signatures)
        references = {"baseline": _Reference(baseline.signatures, accepted, 1.0)}

    size = min(len(seen.signatures), *(len(r.signatures) for r in references.values())) // 2
    own_floor = transport.floor(seen.signatures, size, seed=seed)
    distances = {}
    for name, reference in references.items():
        found = transport.distance(
            seen.signatures, reference.signatures, size, target_floor=own_floor, seed=seed
        )
        distances[name] = SourceDistance(**vars(found), weight=reference.weight)
    # The middle of the interval is steadier than any one draw.
    steady = {
        name: replace(found, excess=found.excess - found.distance + sum(found.interval) / 2)
        for name, found in distances.items()
    }
    nearest = min(steady, key=lambda name: steady[name].excess)

    sample = calibration.sample(seen.predictions.probabilities, seen.signatures)
    estimate = _ESTIMATOR(sample, calibration)
    expected, noise = _expected(references[nearest], len(seen.paths), calibration, seed)
    plainest = min(_contrast(reference.signatures) for reference in references.values())
    evidence = Evidence(
        nearest=nearest,
        distance=steady[nearest],
        spread=_spread(references, distances, size),
        drop=expected - estimate,
        noise=noise,
        detail=_contrast(seen.signatures) / plainest if plainest else 1,
    )
    verdict, reason = judge(evidence)
    margin = float(np.hypot(_ERROR, 1.64 * noise))
    clouds = {("source", name): reference.signatures for name, reference in references.items()}
    return Assessment(
        target=seen.site,
        images=seen.images,
        sampled=len(seen.paths),
        verdict=verdict,
        reason=reason,
        nearest=nearest,
        estimated_accuracy=estimate,
        accuracy_range=(max(0.0, estimate - margin), min(1.0, estimate + margin)),
        reference_accuracy=expected,
        check=_check(seen.predictions.labelled),
        signatures=distances,
        outliers=_outliers(card, seen, np.concatenate(list(clouds.values()))),
        notes=notes + _mix_notes(seen, calibration),
        failures=seen.predictions.failures + (baseline.predictions.failures if baseline else []),
        clouds=clouds | {("target", seen.site): seen.signatures},
    )


def _sources(card: Card, calibration: Calibration) -> dict[str, _Reference]:
    references = {}
    for name, source in card.sources.items():
        if source.signatures.rows >= _LEAST_SOURCE_IMAGES:
            probabilities = calibration.probabilities
            if source.validation and source.validation.images >= _LEAST_SOURCE_IMAGES:
                probabilities = unpack(source.validation, len(card.classes))
            signatures = source.signatures.array().astype(np.float32)
            familiar = Sample(probabilities, np.zeros(len(probabilities), bool))
            references[name] = _Reference(signatures, familiar, source.weight)
    if not references:
        raise InputError(
            f"No source of this model has the {_LEAST_SOURCE_IMAGES} images that a comparison "
            "needs. Train on more, or compare with --baseline FOLDER."
        )
    return references


def _expected(
    reference: _Reference, count: int, calibration: Calibration, seed: int
) -> tuple[float, float]:
    """The estimate for `count` images like the reference's, and the error of a difference to it."""
    generator, sample = np.random.default_rng(seed), reference.sample
    draws = [_ESTIMATOR(sample.resampled(count, generator), calibration) for _ in range(_RESAMPLES)]
    error = np.std(draws, ddof=1) * np.sqrt(1 + count / len(sample.novel))
    return float(np.mean(draws)), float(error)


def _spread(
    references: dict[str, _Reference], distances: dict[str, SourceDistance], size: int
) -> float:
    excesses = (
        transport.wasserstein(references[a].signatures[:size], references[b].signatures[:size])
        - (distances[a].floor + distances[b].floor) / 2
        for a, b in combinations(references, 2)
    )
    return max(excesses, default=0.0)


def _contrast(signatures: Floats) -> float:
    """The typical amplitude outside the first ring, which holds only the mean colour."""
    rings = signatures.reshape(len(signatures), 3, -1)[:, :, 1:]
    return float(np.median(np.linalg.norm(rings, axis=(1, 2))))


def _check(labelled: Predictions) -> Check | None:
    if not labelled:
        return None
    hits, count = int(labelled.correct.sum()), len(labelled)
    risk = -np.log(labelled.probabilities[np.arange(count), labelled.labels].clip(min=1e-30)).mean()
    return Check(count, labelled.accuracy, wilson_interval(hits, count), float(risk))


def _outliers(card: Card, seen: Observation, known: Floats) -> list[Outlier]:
    gaps = transport.costs(seen.signatures, known[: transport.MAX_POINTS]).min(axis=1)
    return [
        Outlier(
            seen.paths[row],
            float(gaps[row]),
            card.classes[seen.predictions.predicted[row]],
            float(seen.predictions.confidence[row]),
        )
        for row in np.argsort(-gaps)[:_OUTLIERS]
    ]


def _mix_notes(seen: Observation, calibration: Calibration) -> list[str]:
    mix, count = calibration.class_mix, len(seen.paths)
    predicted = np.bincount(seen.predictions.predicted, minlength=len(mix)) / count
    moved = np.abs(predicted - mix).sum() / 2
    by_chance = np.sqrt(mix * (1 - mix) / (2 * np.pi * count)).sum()
    if moved < _MOVED_MIX + by_chance:
        return []
    return [
        f"The predicted mix of classes has moved by {moved:.0%} from the sources'. Where the "
        "images have shifted too, the estimate reads that as errors: it is too low if the site's "
        "true mix differs."
    ]
