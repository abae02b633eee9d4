"""What a site is compared with: the model's sources, or a baseline, and the distance to each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from modekit.core.card import Card
from modekit.core.images import typical_size
from modekit.core.scores import Floats
from modekit.theory import transport
from modekit.theory.diagnosis.estimators import Calibration, unpack
from modekit.theory.diagnosis.observation import Observation
from modekit.theory.transport import SourceDistance

LEAST_IMAGES = 20
_LEAST_FLOOR = 0.01  # above the rounding of stored signatures, for a source of equal images


@dataclass(frozen=True)
class Reference:
    """`size` is that of its typical file, if known, and `class_mix` what is predicted there."""

    signatures: Floats
    probabilities: Floats
    weight: float
    size: tuple[int, int] | None
    class_mix: Floats


def of_sources(card: Card, calibration: Calibration) -> dict[str, Reference]:
    references = {}
    for name, source in card.sources.items():
        if source.signatures.rows >= LEAST_IMAGES:
            probabilities = calibration.probabilities
            if source.validation and source.validation.images >= LEAST_IMAGES:
                probabilities = calibration.applied(unpack(source.validation, len(card.classes)))
            mix = np.array(
                [source.class_counts.get(label, 0) for label in range(len(card.classes))]
            )
            references[name] = Reference(
                signatures=source.signatures.array().astype(np.float32),
                probabilities=probabilities,
                weight=source.weight,
                size=source.file_size,
                class_mix=mix / mix.sum(),
            )
    return references


def of_baseline(baseline: Observation, calibration: Calibration) -> dict[str, Reference]:
    found = baseline.predictions
    mix = np.bincount(found.predicted, minlength=len(calibration.class_mix)) / len(found)
    size = typical_size(baseline.paths)
    probabilities = calibration.applied(found.probabilities)
    return {"baseline": Reference(baseline.signatures, probabilities, 1.0, size, mix)}


def distances_to(
    references: dict[str, Reference], signatures: Floats, seed: int
) -> dict[str, SourceDistance]:
    signatures = np.repeat(signatures, 2, axis=0) if len(signatures) == 1 else signatures
    samples: Sequence[Floats] = [signatures, *(each.signatures for each in references.values())]
    size = min(map(len, samples)) // 2
    floor, distances = transport.floor(signatures, size, seed=seed), {}
    for name, each in references.items():
        found = transport.distance(signatures, each.signatures, size, target_floor=floor, seed=seed)
        distances[name] = SourceDistance(**vars(found), weight=each.weight)
    return distances


def nearest_of(distances: dict[str, SourceDistance]) -> tuple[str, SourceDistance]:
    """By the middle of the interval, which is steadier than any one draw."""
    steady = {
        name: replace(found, excess=found.excess - found.distance + sum(found.interval) / 2)
        for name, found in distances.items()
    }
    return min(steady.items(), key=lambda item: item[1].excess)


def differs(distance: SourceDistance) -> bool:
    """Whether the site lies twice as far from a source as two samples of that source do."""
    return distance.excess >= max(distance.floor, _LEAST_FLOOR)
