"""From a sample of a site to what has changed, the likely accuracy, and the verdict."""

from dataclasses import replace

import numpy as np

from modekit.core.card import Card
from modekit.core.errors import InputError, listing
from modekit.core.images import typical_size
from modekit.core.predictions import Predictions
from modekit.core.scores import Floats, clopper_pearson
from modekit.theory import transport
from modekit.theory.diagnosis import accuracy, changes, references
from modekit.theory.diagnosis.estimators import Calibration
from modekit.theory.diagnosis.observation import Observation
from modekit.theory.diagnosis.references import Reference
from modekit.theory.diagnosis.results import Assessment, Check, LabelledAccuracy, Outlier, Referee
from modekit.theory.diagnosis.verdict import Evidence, judge

_OUTLIERS = 12
_MOST_UNREAD = 0.1


def assess(
    card: Card,
    seen: Observation,
    baseline: Observation | None,
    seed: int,
    referee: Referee | None = None,
    opinions: tuple[Floats, ...] = (),
    labels: LabelledAccuracy | None = None,
) -> Assessment:
    """`opinions` are a referee's, on the site and on any baseline."""
    if not any(source.validation for source in card.sources.values()):
        raise InputError(
            "The model's card does not describe its sources, so there is nothing to compare a "
            "site with. Export it again from its run."
        )
    calibration, notes = Calibration.of(card), []
    if baseline is None:
        known = references.of_sources(card, calibration)
        if few := [name for name in card.sources if name not in known]:
            notes.append(f"Too small to compare with: {listing(few)}.")
    else:
        known = references.of_baseline(baseline, calibration)
    distances = references.distances_to(known, seen.signatures, seed)
    nearest, distance = references.nearest_of(distances)

    differs = references.differs(distance)
    estimate, expected, noise = accuracy.alone(
        card, calibration, seen, known[nearest], differs or baseline is not None, seed
    )
    if referee:
        estimate = accuracy.with_referee(estimate, referee, opinions[0], seen.predictions)
    if referee and baseline:
        accepted = replace(estimate, value=expected)
        expected = accuracy.with_referee(accepted, referee, opinions[1], baseline.predictions).value
    if labels and labels.coverage:
        estimate = accuracy.Estimate(labels.accuracy, *labels.interval)
        noise = float(np.hypot(noise, (estimate.high - estimate.low) / 4))

    unread = _unread(seen) or (_unread(baseline) if baseline else None)
    evidence = Evidence(
        nearest=nearest,
        differs=differs,
        drop=expected - estimate.value,
        noise=noise,
        least_drop=min(expected, calibration.accuracy) - estimate.high,
        blank=changes.is_blank(seen.signatures, [each.signatures for each in known.values()]),
        unread=unread,
    )
    verdict, reason = judge(evidence)
    moved = changes.mix_change(seen.predictions.predicted, known[nearest].class_mix, card.classes)
    if moved and not (labels and labels.coverage) and not (referee and referee.weight):
        notes.append("If the site's true mix of classes differs too, the estimate is too low.")
    clouds = {("source", name): reference.signatures for name, reference in known.items()}
    return Assessment(
        target=seen.site,
        images=seen.images,
        sampled=len(seen.paths),
        verdict=verdict,
        reason=reason,
        nearest=nearest,
        estimated_accuracy=estimate.value,
        accuracy_range=(estimate.low, estimate.high),
        reference_accuracy=expected,
        check=_check(seen.predictions[~seen.learned].labelled),
        signatures=distances,
        outliers=_outliers(card, seen, np.concatenate(list(clouds.values()))),
        notes=notes,
        failures=seen.predictions.failures + (baseline.predictions.failures if baseline else []),
        clouds=clouds | {("target", seen.site): seen.signatures},
        changes=_visible(seen, nearest, known[nearest]) + moved,
        referee=referee,
        labels=labels,
        complete=not unread,
        sample=(card.classes, seen.predictions),
    )


def _unread(seen: Observation) -> str | None:
    if seen.unlisted:
        return f"The folder {listing(seen.unlisted, 3)} cannot be listed"
    if seen.unread > _MOST_UNREAD:
        return f"{seen.unread:.0%} of the images of {seen.site} cannot be read"
    return None


def _visible(seen: Observation, name: str, nearest: Reference) -> list[str]:
    words = changes.visible_changes(seen.signatures, nearest.signatures)
    sizes = changes.resolution_change(typical_size(seen.paths), nearest.size)
    if not words:
        return sizes
    joined = " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
    return [f"The images are {joined} than those of {name}.", *sizes]


def _check(labelled: Predictions) -> Check | None:
    if not labelled:
        return None
    hits, count = int(labelled.correct.sum()), len(labelled)
    risk = -np.log(labelled.probabilities[np.arange(count), labelled.labels].clip(min=1e-30)).mean()
    return Check(count, labelled.accuracy, clopper_pearson(hits, count), float(risk))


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
