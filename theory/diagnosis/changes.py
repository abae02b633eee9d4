"""How a site's images differ from a source's, in things that one can see.

Each is read from the signatures, so an ONNX file needs no image of its sources.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod, sqrt

import numpy as np
from scipy.special import logit
from scipy.stats import hypergeom

from modekit.core.lineage import Mask
from modekit.core.scores import Floats, Integers, auroc
from modekit.theory.diagnosis.estimators import moved_by_chance

_LEAST_RATIO, _LARGE_RATIO = 1.25, 2.0
_LEAST_SEPARATION = 0.2  # of the AUROC from a half
_LEAST_TINT = 0.12
_LEAST_SCALE = 1.4
_MOVED_MIX = 0.15
_FALSE_ALARMS = 0.002  # of a check's rates, over all classes
_LEAST_OF_A_KIND, _LEAST_SHARE_OF_A_KIND, _MOST_VARIANCE_WITHIN = 15, 0.15, 0.12
_TINTS = {
    "redder": (1, -0.5, -0.5),
    "yellower": (0.5, 0.5, -1),
    "greener": (-0.5, 1, -0.5),
    "more cyan": (-1, 0.5, 0.5),
    "bluer": (-0.5, -0.5, 1),
    "more purple": (0.5, -1, 0.5),
}


@dataclass(frozen=True)
class _Look:
    """A value for each image. All but the `brightness` stay the same under another exposure."""

    brightness: Floats
    contrast: Floats
    detail: Floats
    grain: Floats
    colourfulness: Floats
    tint: Floats

    @classmethod
    def of(cls, signatures: Floats) -> "_Look":
        rings = signatures.reshape(len(signatures), 3, -1).astype(np.float64) + 1e-4
        mean, middle = rings[:, :, 0], rings.shape[2] // 2
        coarse, medium, fine = (
            np.linalg.norm(rings[:, :, part], axis=(1, 2))
            for part in (slice(1, middle), slice(middle, -2), slice(-2, None))
        )
        low = rings[:, :, :middle]
        return cls(
            brightness=mean.mean(axis=1),
            contrast=coarse / mean.mean(axis=1),
            detail=fine / coarse,
            grain=fine / medium,
            colourfulness=0.01 + low.std(axis=1).sum(axis=1) / low.mean(axis=1).sum(axis=1),
            tint=mean / mean.mean(axis=1, keepdims=True) - 1,
        )


def visible_changes(site: Floats, source: Floats) -> list[str]:
    """Comparatives, such as "much darker", from the two samples' signatures."""
    new, old = _Look.of(site), _Look.of(source)
    # Noise flattens the spectrum and adds to it. Thin lines only flatten it.
    rougher = _compared(new.detail * new.contrast, old.detail * old.contrast, "", "more")
    noisier = rougher and _compared(new.grain, old.grain, "", "more")
    colour = _compared(new.colourfulness, old.colourfulness, "less colourful", "more colourful")
    tint = None if colour and "less" in colour else _tint(new.tint, old.tint)
    found = (
        _compared(new.brightness, old.brightness, "darker", "brighter"),
        _compared(new.detail, old.detail, "blurrier", "noisier" if noisier else "sharper"),
        _compared(new.contrast, old.contrast, "lower in contrast", "higher in contrast"),
        tint or colour,
    )
    return [change for change in found if change]


def _compared(new: Floats, old: Floats, less: str, more: str) -> str | None:
    """A change must be large in the median, and must hold for most pairs of images."""
    ratio = float(np.median(new) / np.median(old))
    size, word = max(ratio, 1 / ratio), more if ratio > 1 else less
    if not word or size < _LEAST_RATIO or abs(auroc(new, old) - 0.5) < _LEAST_SEPARATION:
        return None
    return f"much {word}" if size >= _LARGE_RATIO else word


def _tint(new: Floats, old: Floats) -> str | None:
    shift = np.median(new, axis=0) - np.median(old, axis=0)
    name = max(_TINTS, key=lambda name: float(shift @ _TINTS[name]))
    separation = auroc(new @ _TINTS[name], old @ _TINTS[name]) - 0.5
    return name if shift @ _TINTS[name] >= _LEAST_TINT and separation >= _LEAST_SEPARATION else None


def two_kinds(signatures: Floats) -> Mask | None:
    """The commoner kind, if a gap in brightness, tint or sharpness parts the images in two.

    The widest split of one bell curve leaves 36% of its variance within the parts, and that of an
    even spread 25%.
    """
    look, count = _Look.of(signatures), len(signatures)
    least = max(_LEAST_OF_A_KIND, round(_LEAST_SHARE_OF_A_KIND * count))
    if count < 2 * least:
        return None
    tints = [look.tint @ direction for direction in list(_TINTS.values())[:3]]
    left, kind = _MOST_VARIANCE_WITHIN, None
    for values in (np.log(look.brightness), np.log(look.detail), *tints):
        ordered, sizes = np.sort(values - values.mean()), np.arange(least, count - least + 1)
        between = np.cumsum(ordered)[sizes - 1] ** 2 * count / (sizes * (count - sizes))
        within = 1 - between.max() / max(float(ordered @ ordered), 1e-12)
        lower = values - values.mean() < ordered[sizes[between.argmax()]]
        if within < left and visible_changes(signatures[lower], signatures[~lower]):
            left, kind = within, lower if lower.mean() >= 0.5 else ~lower
    return kind


def look_changes(site: Floats, source: Floats, name: str) -> list[str]:
    """A sentence or none. A median would hide a change that only some of the images have."""

    def described(part: Floats) -> str:
        words = visible_changes(part, source)
        return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))

    if (kind := two_kinds(site)) is not None and two_kinds(source) is None:
        parts = (
            f"{own.mean():.0%} are {words} than those of {name}"
            if (words := described(site[own]))
            else f"{own.mean():.0%} look like those of {name}"
            for own in (kind, ~kind)
        )
        return [f"The images are of two kinds: {'; '.join(parts)}."]
    return [f"The images are {words} than those of {name}."] if (words := described(site)) else []


def resolution_change(new: tuple[int, int] | None, old: tuple[int, int] | None) -> list[str]:
    """A sentence or none, from the typical heights and widths of the files."""
    if not (new and old) or 1 / _LEAST_SCALE < sqrt(prod(new) / prod(old)) < _LEAST_SCALE:
        return []
    way = "higher" if prod(new) > prod(old) else "lower"
    return [f"The resolution is {way}: about {new[1]}x{new[0]} pixels, against {old[1]}x{old[0]}."]


def mix_change(predicted: Integers, usual: Floats, classes: Sequence[str]) -> list[str]:
    shares = np.bincount(predicted, minlength=len(usual)) / len(predicted)
    if np.abs(shares - usual).sum() / 2 < _MOVED_MIX + moved_by_chance(usual, len(predicted)):
        return []
    more, less = int((shares - usual).argmax()), int((shares - usual).argmin())
    return [
        f"The mix of predicted classes differs: {classes[more]} has {shares[more]:.0%}, not "
        f"{usual[more]:.0%}, and {classes[less]} {shares[less]:.0%}, not {usual[less]:.0%}."
    ]


def rate_changes(
    counts: Integers, usual: Integers, classes: Sequence[str]
) -> dict[str, tuple[float, float]]:
    """Each class whose share of the predictions has clearly changed: from what, and to what.

    Its odds must have doubled or halved, and pass Fisher's exact test.
    """
    total, usual_total, changed = int(counts.sum()), int(usual.sum()), {}
    both, all_images = counts + usual, total + usual_total
    chance = 2 * np.minimum(
        hypergeom.cdf(counts, all_images, both, total),
        hypergeom.sf(counts - 1, all_images, both, total),
    )
    odds = logit((counts + 0.5) / (total + 1)) - logit((usual + 0.5) / (usual_total + 1))
    for label in np.flatnonzero((chance < _FALSE_ALARMS / len(classes)) & (abs(odds) > np.log(2))):
        changed[classes[int(label)]] = (
            float(usual[label] / usual_total),
            float(counts[label] / total),
        )
    return changed


def typical(signatures: Floats, count: int) -> Integers:
    """The rows of the images nearest to the median signature."""
    return np.argsort(np.linalg.norm(signatures - np.median(signatures, axis=0), axis=1))[:count]


def is_blank(site: Floats, sources: Sequence[Floats]) -> bool:
    """Whether it has under a twentieth of the plainest source's contrast."""

    def amplitude(signatures: Floats) -> float:
        rings = signatures.reshape(len(signatures), 3, -1)[:, :, 1:]
        return float(np.median(np.linalg.norm(rings, axis=(1, 2))))

    return amplitude(site) < 0.05 * min(map(amplitude, sources))
