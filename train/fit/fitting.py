"""The settings that follow from the sources."""

from functools import cache, partial

import numpy as np
import torch

from modekit.core.console import log
from modekit.core.data.dataset import DomainDataset
from modekit.core.data.problems import mirrored_classes
from modekit.core.depth import fitting_range
from modekit.core.errors import listing
from modekit.core.images import stored_range
from modekit.core.run import open_run
from modekit.train.config.settings import Flat, Settings
from modekit.train.data.colour import are_grey, colour_pairs
from modekit.train.data.sources import Sources
from modekit.train.hardware.seeds import forked_rng
from modekit.train.methods.registry import PROBE, resolve
from modekit.train.runs.load import stored_settings
from modekit.train.styles.families.invariance import Invariance

_RANGES_READ = 200
_UNEVEN = 4  # times as many images in the largest class as in the smallest
_UNEVEN_PARTS, _LEAST_PART = 2, 10  # of a class in a source. Fewer images would be memorised
_LEAST_TO_SELECT = 200  # validation images. Among fewer, an early checkpoint wins by chance
_NAMED_AS_MIRRORS = "some classes are named like mirror images of others"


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
    """With a value for each setting that is `auto`."""
    settings = resolve(settings.flat() | _for_balance(settings, sources))
    settings = resolve(settings.flat() | _for_colour(settings, sources))
    settings = resolve(settings.flat() | _for_stain(settings, sources))
    with forked_rng():
        torch.manual_seed(0)
        return resolve(settings.flat() | _for_geometry(settings, sources))


def _for_balance(settings: Settings, sources: Sources) -> Flat:
    by_source, classes = sources.dataset.counts(), sources.dataset.classes
    counts, parts = by_source.sum(axis=0), by_source[by_source > 0]
    uneven = counts.max() >= _UNEVEN * counts.min()
    both = parts.max() >= _UNEVEN_PARTS * parts.min() and parts.min() >= _LEAST_PART
    fitting = {"data.balance": "none", "select_by": "accuracy"}
    if both or uneven:
        balance = "both" if both and len(by_source) > 1 else "classes"
        fitting = {"data.balance": balance, "select_by": "balanced-accuracy"}
    if len(sources.validation) < _LEAST_TO_SELECT and not settings.init:  # a parent must compete
        fitting["select_by"] = "last"
    chosen: Flat = {key: v for key, v in fitting.items() if settings.flat()[key] == "auto"}
    so = ", ".join(f"{key}={value}" for key, value in chosen.items())
    if chosen and uneven:
        log.info(
            "The classes are uneven: %s has %d images, and %s %d. So: %s",
            *(classes[counts.argmax()], counts.max(), classes[counts.argmin()], counts.min(), so),
        )
    elif chosen and both:
        log.info(
            "A source has from %d to %d images of a class. So: %s", parts.min(), parts.max(), so
        )
    return chosen


def _for_geometry(settings: Settings, sources: Sources) -> Flat:
    if settings.method == PROBE:  # it sees each image as it is
        return {"augment.flip": False} if settings.augment.flip == "auto" else {}
    keep, tests = settings.options.get("keep", ()), cache(partial(Invariance, sources))
    against: dict[str, str | None] = {}
    if "orientation" in keep and settings.augment.flip:
        against["mirrors"] = "keep has orientation"
    elif settings.augment.flip == "auto":
        named = any(mirrored_classes(sources.dataset.classes))
        against["mirrors"] = _NAMED_AS_MIRRORS if named else tests().against_mirrors()
    chosen: Flat = {"augment.flip": not against["mirrors"]} if against else {}
    if settings.options.get("geometry") == "auto":
        against["scale"] = "keep has size" if "size" in keep else tests().against_scale()
        if not chosen.get("augment.flip", settings.augment.flip):
            against["turns"] = "the images are not mirrored"
        else:
            against["turns"] = tests().against_turns()
        against |= _lacked_by_parent(settings)
        chosen["geometry"] = [name for name in ("scale", "turns") if not against[name]]
    if "size" in keep:
        chosen["augment.crop"] = 1
    if allowed := [name for name, cause in against.items() if not cause]:
        log.info("Augmentations that keep the labels: %s", listing(allowed))
    for name, cause in against.items():
        if cause:
            log.info("No %s, as %s", name, cause)
    return chosen


def _lacked_by_parent(settings: Settings) -> dict[str, str]:
    """The new sources may be too few to show again what ruled it out."""
    had = settings.init and stored_settings(open_run(settings.init)).options.get("geometry")
    return {name: "the parent had none" for name in ("scale", "turns") if had and name not in had}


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


def _for_stain(settings: Settings, sources: Sources) -> Flat:
    if settings.options.get("stain") != "auto":
        return {}
    if grey := are_grey(sources):
        log.info("The images are grey, so MODE-X does not stain all of them")
    return {"stain": 0 if grey else 1}
