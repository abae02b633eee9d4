"""From a sample of a site to what has changed, the likely accuracy, and the verdict."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from modekit.core.card import Card
from modekit.core.centring import SHIFTED, Centring, SourceFeatures
from modekit.core.errors import InputError, listing
from modekit.core.images import typical_size
from modekit.core.labelling.scores import in_doubt
from modekit.core.predictions import Predictions
from modekit.core.scores import Floats, Integers, clopper_pearson, mostly_missed
from modekit.theory import transport
from modekit.theory.diagnosis import accuracy, changes, references, shift
from modekit.theory.diagnosis.accuracy import Estimate
from modekit.theory.diagnosis.estimators import Calibration
from modekit.theory.diagnosis.labels import Measured, of_adaptation
from modekit.theory.diagnosis.observation import Observation
from modekit.theory.diagnosis.references import Reference
from modekit.theory.diagnosis.results import Assessment, Basis, Check, Outlier, Referee
from modekit.theory.diagnosis.second_opinion import SecondOpinion
from modekit.theory.diagnosis.verdict import Evidence, judge

_OUTLIERS = 12
_MOST_UNREAD = 0.1
_FEW_IMAGES = 50
_MARGIN_IF_LATER = 0.05


@dataclass(frozen=True)
class Known:
    """What is known beside the model's card and its predictions.

    `centring` has its sources' features, and `held_out` is its accuracy on held-out sources.
    `opinions` are the `referee`'s, on the site and on any baseline, and `second` is its centred
    one. `usual` counts the predictions of earlier checks.
    """

    centring: Centring | None = None
    held_out: float | None = None
    referee: Referee | None = None
    opinions: tuple[Floats, ...] = ()
    second: SecondOpinion | None = None
    labels: Measured | None = None
    usual: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class _Shift:
    """How a site lies to some references."""

    references: dict[str, Reference]
    distances: dict[str, transport.SourceDistance]
    nearest: str
    look: float
    look_differs: bool
    features: float | None

    @classmethod
    def of(
        cls, seen: Observation, known: dict[str, Reference], features: float | None, seed: int
    ) -> "_Shift":
        distances = references.distances_to(known, seen.signatures, seed)
        nearest, distance = references.nearest_of(distances)
        clouds = [each.signatures for each in known.values()]
        look = shift.separation(seen.signatures, clouds)
        apart = shift.is_apart(look, len(seen.paths), sum(map(len, clouds)))
        # Another mix of classes moves the spectra too. The features know to leave that out.
        moved = references.differs(distance) and (features is None or features > SHIFTED)
        if features is None:
            moved |= min(shift.mean_gap(seen.signatures, own) for own in clouds) > shift.LARGE_GAP
        return cls(known, distances, nearest, max(0, 2 * look - 1), apart or moved, features)

    @property
    def features_differ(self) -> bool:
        return (self.features or 0) > SHIFTED

    @property
    def differs(self) -> bool:
        return self.look_differs or self.features_differ


def assess(
    card: Card,
    seen: Observation,
    baseline: Observation | None,
    seed: int,
    known: Known | None = None,
) -> Assessment:
    if not any(source.validation for source in card.sources.values()):
        raise InputError(
            "The model's card does not describe its sources, so there is nothing to compare a "
            "site with. Export it again from its run."
        )
    known, calibration, found = known or Known(), Calibration.of(card), seen.predictions
    sources, notes = references.of_sources(card, calibration), []
    if not sources and baseline is None:
        raise InputError(
            f"No source of this model has the {references.LEAST_IMAGES} images that a comparison "
            "needs. Train on more, or compare with --baseline FOLDER."
        )
    if baseline is None and (few := [name for name in card.sources if name not in sources]):
        notes.append(f"Too small to compare with: {listing(few)}.")
    own = _Shift.of(seen, sources, _feature_shift(known, found), seed) if sources else None
    if baseline:
        accepted = references.of_baseline(baseline, calibration)
        lies = _Shift.of(seen, accepted, _feature_shift(known, found, baseline.predictions), seed)
    else:
        assert own
        lies = own
    nearest, novel = lies.references[lies.nearest], own is None or own.differs
    counts = _counts(card, found.decided(card).predicted)
    estimate, expected, noise, basis = _estimate(
        card, calibration, seen, baseline, nearest, novel, known, seed
    )

    labels, familiar = known.labels, _is_adapted_site(card, seen)
    if card.site and familiar and card.site.random and not (labels and labels.accuracy.coverage):
        estimate, basis, labels = _by_adaptation(card, seen, labels)
        expected = estimate.value if baseline else expected
    elif labels and labels.accuracy.coverage:
        low, high = labels.accuracy.interval
        if labels.outdated:
            low, high = min(low, estimate.low), max(high, estimate.high)
        estimate, basis = Estimate(labels.accuracy.accuracy, low, high), "labels"
    if by_labels := basis in ("labels", "adaptation"):
        noise = float(np.hypot(noise, (estimate.high - estimate.low) / 4))
    usual_accuracy = (card.site and card.site.source_accuracy) or calibration.accuracy
    if novel and not baseline:
        expected = usual_accuracy

    rates, rate_words, watched = _rates(card, counts, nearest, baseline, known)
    moved = changes.mix_change(found.predicted, nearest.class_mix, card.classes)
    per_class = labels.per_class if labels else {}
    doubts = rate_words * watched
    if missed := mostly_missed(per_class):
        doubts.append(f"By the labels, it misses most of {listing(missed, 3)}.")
    if labels and labels.outdated:
        doubts.append("The site has changed since it was labelled.")
    if (
        moved
        and not by_labels
        and basis != "referee"
        and (novel or (rates and lies.features is None))
    ):
        unclear = (
            "The changed mix of predictions may be the site's own, or a model that fails there. "
            "Only labels can tell."
        )
        (notes if novel else doubts).append(unclear + " The range covers both." * novel)
    if len(found) < _FEW_IMAGES:
        notes.append(f"With only {len(found)} images, just a large change can show.")
    if novel and not by_labels:
        notes.append(_of_other_sites(card, known.held_out))

    unread = _unread(seen) or (_unread(baseline) if baseline else None)
    ends = estimate.low, estimate.high
    assured = by_labels and not in_doubt(estimate.value, ends, per_class, usual_accuracy)
    vouched = assured and familiar and not baseline
    evidence = Evidence(
        nearest=card.site.name if vouched and card.site else lies.nearest,
        images=len(found),
        look_differs=lies.look_differs and not vouched,
        features_differ=lies.features_differ and not vouched,
        drop=expected - estimate.value,
        noise=noise,
        least_drop=min(expected, usual_accuracy) - estimate.high,
        measured=by_labels or basis == "referee",
        blank=changes.is_blank(seen.signatures, [r.signatures for r in lies.references.values()]),
        unread=unread,
        doubts=doubts,
    )
    verdict, reason = judge(evidence)
    trusted = (verdict == "near" and not novel) or (
        assured and not (unread or doubts or evidence.blank)
    )
    clouds = {("source", name): each.signatures for name, each in lies.references.items()}
    rule, novelty = card.unknown, found.novelty
    return Assessment(
        target=seen.site,
        images=seen.images,
        sampled=len(seen.paths),
        verdict=verdict,
        reason=reason,
        nearest=lies.nearest,
        estimated_accuracy=estimate.value,
        accuracy_range=(estimate.low, estimate.high),
        reference_accuracy=expected,
        check=_check(found.decided(card)[~seen.learned].labelled),
        signatures=lies.distances,
        outliers=_outliers(card, seen, np.concatenate(list(clouds.values()))),
        notes=list(filter(None, notes)),
        failures=found.failures + (baseline.predictions.failures if baseline else []),
        clouds=clouds | {("target", seen.site): seen.signatures},
        changes=_visible(seen, lies.nearest, nearest) + (moved or rate_words * (not watched)),
        referee=known.referee,
        labels=labels.accuracy if labels else None,
        complete=not unread,
        in_doubt=not trusted,
        estimated_from=basis,
        per_class=per_class,
        predicted=dict(zip(card.classes, counts.tolist(), strict=True)),
        rate_changes=rates,
        look_shift=lies.look,
        feature_shift=lies.features,
        unknown=float((novelty > rule.threshold).mean()) if rule and novelty is not None else None,
        sample=(card.classes, replace(found, features=None)),
    )


def _feature_shift(
    known: Known, found: Predictions, baseline: Predictions | None = None
) -> float | None:
    if known.centring is None or found.features is None:
        return None
    if baseline is None or baseline.features is None:
        return known.centring.shift(found.features)
    zeros = np.zeros(len(baseline), np.int64)
    accepted = SourceFeatures(baseline.features, baseline.predicted, zeros, zeros > 0)
    return known.centring.shift(found.features, accepted)


def _estimate(
    card: Card,
    calibration: Calibration,
    seen: Observation,
    baseline: Observation | None,
    nearest: Reference,
    novel: bool,
    known: Known,
    seed: int,
) -> tuple[Estimate, float, float, Basis]:
    """Without labels: the estimate, the same for the reference, and their gap's standard error."""
    found, referee = seen.predictions, known.referee
    estimate, expected, noise = accuracy.alone(card, calibration, seen, nearest, novel, seed)
    basis: Basis = "predictions"
    if novel and not (referee and referee.weight == 1):
        opinions = [SecondOpinion.of(found, calibration, known.centring)]
        opinions += [known.second] if known.second else []
        lowered = accuracy.at_another_site(estimate, opinions, found, known.held_out)
        expected -= (estimate.value - lowered.value) * bool(baseline)  # it is of the same site
        estimate, basis = lowered, "features" if known.centring else basis
    if referee and referee.weight:
        estimate = accuracy.with_referee(estimate, referee, known.opinions[0], found)
        basis = "referee" if referee.weight >= 0.5 and referee.independent else basis
        if baseline:
            accepted, opinion = replace(estimate, value=expected), known.opinions[1]
            expected = accuracy.with_referee(accepted, referee, opinion, baseline.predictions).value
    return estimate, expected, noise, basis


def _is_adapted_site(card: Card, seen: Observation) -> bool:
    """Whether the images look like those that it was adapted to, and get the same predictions."""
    if not (site := card.site):
        return False
    usual = site.signatures.array().astype(np.float32)
    if shift.is_apart(shift.separation(seen.signatures, [usual]), len(seen.paths), len(usual)):
        return False
    counts = _counts(card, seen.predictions.predicted)
    return not changes.rate_changes(counts, np.array(site.counts), card.classes)


def _by_adaptation(
    card: Card, seen: Observation, given: Measured | None
) -> tuple[Estimate, Basis, Measured | None]:
    """Its labels are a sample of the images that it was adapted to, and of no later ones."""
    assert card.site
    measured = of_adaptation(card.site, card.classes)
    value, (low, high) = measured.accuracy.accuracy, measured.accuracy.interval
    if seen.adapted and not given:
        return Estimate(value, low, high), "labels", measured
    ends = max(0, low - _MARGIN_IF_LATER), min(1, high + _MARGIN_IF_LATER)
    return Estimate(value, *ends), "adaptation", given


def _rates(
    card: Card, counts: Integers, nearest: Reference, baseline: Observation | None, known: Known
) -> tuple[dict[str, tuple[float, float]], list[str], bool]:
    """The changed rates, the same in words, and whether they are held against the same site's."""
    if baseline:
        usual, where = _counts(card, baseline.predictions.decided(card).predicted), "the baseline"
    elif known.usual:
        usual = np.array([known.usual.get(name, 0) for name in card.classes])
        where = "earlier checks"
    elif card.site and not card.operating_point:
        usual, where = np.array(card.site.counts), card.site.name
    else:
        usual, where = _counts(card, card.decide(nearest.probabilities)), "validation"
    rates = changes.rate_changes(counts, usual, card.classes)
    largest = sorted(rates.items(), key=lambda item: item[1][0] - item[1][1])
    words = [
        f"The rate of {name} has {'risen' if now > was else 'fallen'} from {was:.0%} in {where} "
        f"to {now:.0%}."
        for name, (was, now) in largest[: 1 if len(card.classes) == 2 else 3]
    ]
    return rates, words, bool(baseline or known.usual)


def _counts(card: Card, predicted: Integers) -> Integers:
    return np.bincount(predicted, minlength=len(card.classes))


def _of_other_sites(card: Card, held_out: float | None) -> str:
    if len(card.sources) == 1:
        return "The model learned from one source, so nothing is known of how it does at others."
    if held_out is None:
        return ""
    return f"On sources that were held out in turn, such a model had {held_out:.0%}."


def _unread(seen: Observation) -> str | None:
    if seen.unlisted:
        return f"The folder {listing(seen.unlisted, 3)} cannot be listed"
    if seen.unread > _MOST_UNREAD:
        return f"{seen.unread:.0%} of the images of {seen.site} cannot be read"
    return None


def _visible(seen: Observation, name: str, nearest: Reference) -> list[str]:
    sizes = changes.resolution_change(typical_size(seen.paths), nearest.size)
    return changes.look_changes(seen.signatures, nearest.signatures, name) + sizes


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
