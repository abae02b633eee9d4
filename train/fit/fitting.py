"""The settings that follow from the sources."""

import numpy as np

from modekit.core.console import log
from modekit.core.data.dataset import DomainDataset
from modekit.core.data.problems import mirrored_classes
from modekit.core.depth import fitting_range
from modekit.core.images import stored_range
from modekit.train.config.settings import Flat, Settings
from modekit.train.data.colour import colour_pairs
from modekit.train.data.sources import Sources
from modekit.train.methods.registry import PROBE, resolve

_RANGES_READ = 200
_UNEVEN = 4  # times as many images in the largest class as in the smallest


def with_range(settings: Settings, sources: DomainDataset) -> Settings:
    """Unless one is given, deep images get the pixel range of a sample of each source."""
    if settings.data.pixel_range:
        return settings
    rows = np.random.default_rng(0).permutation(len(sources))
    each = max(1, _RANGES_READ // len(sources.domain_names))
    sample = (rows[sources.domains[rows] == domain][:each] for domain in np.unique(sources.domains))
    ranges = list(filter(None, (stored_range(sources.path(r)) for own in sample for r in own)))
    if not ranges or not (found := fitting_range(np.min(ranges).item(), np.max(ranges).item())):
        return settings
    log.info("Black is %g and white %g in the images of more than 8 bits (--pixel-range)", *found)
    return resolve(settings.flat() | {"data.pixel_range": found})


def fitted_to(settings: Settings, sources: Sources) -> Settings:
    counts, classes, given = (
        sources.dataset.counts().sum(axis=0),
        sources.dataset.classes,
        settings.flat(),
    )
    uneven = counts.max() >= _UNEVEN * counts.min()
    mirrored = any(mirrored_classes(classes))
    fitting: Flat = {
        "data.balance": "classes" if uneven else "none",
        "select_by": "balanced-accuracy" if uneven else "accuracy",
        "augment.flip": not mirrored,
    }
    chosen = {key: value for key, value in fitting.items() if given[key] == "auto"}
    if uneven and (own := [f"{k}={v}" for k, v in chosen.items() if k != "augment.flip"]):
        log.info(
            "The classes are uneven: %s has %d images, and %s %d. So: %s",
            *(classes[counts.argmax()], counts.max()),
            *(classes[counts.argmin()], counts.min(), ", ".join(own)),
        )
    if mirrored and "augment.flip" in chosen:
        log.info("Some classes may be mirror images of others, so no image is flipped")
    return resolve(given | chosen | _for_colour(settings, sources))


def _for_colour(settings: Settings, sources: Sources) -> Flat:
    keep, asked = settings.options.get("keep", ()), settings.augment.keep_colour
    if asked == "auto":
        pairs = [] if "colour" in keep or settings.method == PROBE else colour_pairs(sources)
        if pairs:
            log.info(
                "%s and %s differ in colour alone, so no augmentation changes colours. "
                "If that is a shortcut, add --set augment.keep_colour=false",
                *pairs[0],
            )
        asked = bool(pairs) or "colour" in keep
    if not asked:
        return {"augment.keep_colour": False}
    off = {"augment.keep_colour": True, "augment.jitter": 0, "augment.hue": 0, "augment.grey": 0}
    return off | ({"keep": sorted({*keep, "colour"})} if "keep" in settings.options else {})
