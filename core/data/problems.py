"""The faults of a data set that would otherwise go unnoticed."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

import numpy as np
from numpy.typing import NDArray

from modekit.core.data.dataset import DomainDataset, Problem
from modekit.core.data.names import Split, is_text, name_key, words
from modekit.core.errors import listing
from modekit.core.images import Frame, stored_range
from modekit.core.scores import UNLABELLED

_MOST_NAMES_COMPARED = 300
_NEIGHBOURS = 4
_RANGES_READ = 32
_MIRRORED = (
    *({"left", "right"}, {"l", "r"}, {"east", "west"}, {"cw", "ccw"}, {"b", "d"}, {"p", "q"}),
    *({"clockwise", "counterclockwise"}, {"clockwise", "anticlockwise"}),
)
_LEAST_CONTRAST, _NEAR_COPY_ERROR = 32, 1.5  # in grey levels of a thumbnail


def index_problems(dataset: DomainDataset, flip: bool = True) -> list[Problem]:
    """What shows in the names and counts alone. `flip` says whether training mirrors images."""
    counts = dataset.counts()
    return [
        *dataset.problems,
        *name_problems(dataset),
        *_class_count(dataset),
        *_missing_classes(dataset, counts),
        *_classes_by_split(dataset),
        *(_mirrored_classes(dataset.classes) if flip else ()),
        *_similar_names(dataset, counts),
        *_small_classes(dataset),
        *_straddling_groups(dataset),
    ]


def name_problems(dataset: DomainDataset) -> Iterator[Problem]:
    for kind, names in (("class", dataset.classes), ("domain", dataset.domain_names)):
        for name in names:
            if not is_text(name):
                message = f"this {kind}'s name is not UTF-8, so no model can store it; rename it"
                yield Problem("bad-name", name, message)


def _class_count(dataset: DomainDataset) -> Iterator[Problem]:
    if len(dataset.classes) == 1:
        yield Problem("one-class", dataset.classes[0], only_class(dataset))


def only_class(dataset: DomainDataset) -> str:
    lack = f"only the class '{dataset.classes[0]}', and a classifier needs two"
    if len(dataset.domain_names) == 1:
        return f"there is {lack}. Give the folder that holds the class folders"
    return (
        f"the domains {listing(dataset.domain_names, 5)} have {lack}. "
        "If they are the classes, add --layout classes"
    )


def _classes_by_split(dataset: DomainDataset) -> Iterator[Problem]:
    """Classes that the official splits keep from training, or from validation."""
    listed = (dataset.splits & Split.TRAIN) > 0
    validates = ((dataset.splits & Split.VALIDATION) > 0) & ~listed
    official = np.isin(dataset.domains, dataset.domains[validates])
    trains = (dataset.splits != Split.TEST) & ~validates
    for side, rows in (("training", trains), ("validation", validates | (trains & ~official))):
        if rows.any():
            for label in np.setdiff1d(np.arange(len(dataset.classes)), dataset.labels[rows]):
                name = dataset.classes[label]
                if side == "training" or label in dataset.labels[trains]:
                    yield Problem("missing-class", name, f"'{name}' has no {side} image")
        elif side == "training" and len(dataset):
            yield Problem("missing-class", str(dataset.root), "no image is in a training split")


def _mirrored_classes(classes: Sequence[str]) -> Iterator[Problem]:
    by_words = {words(name): name for name in classes}
    for first, second in map(sorted, _MIRRORED):
        for own, name in by_words.items():
            mirrored = tuple(second if word == first else word for word in own)
            telling = len(first) > 1 or len(own) == 1
            if mirrored != own and mirrored in by_words and telling:
                message = (
                    f"'{name}' and '{by_words[mirrored]}' may be mirror images, and training flips "
                    "images at random. If so, add --set augment.flip=false"
                )
                yield Problem("mirrored-classes", name, message)


def _missing_classes(dataset: DomainDataset, counts: NDArray[np.int64]) -> Iterator[Problem]:
    for domain, row in zip(dataset.domain_names, counts, strict=True):
        if missing := [dataset.classes[label] for label in np.flatnonzero(row == 0)]:
            yield Problem("missing-class", domain, f"{domain} has no image of {listing(missing)}")


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", name_key(name))))


def _stem(name: str) -> str | float:
    try:
        return float(name)
    except ValueError:
        return _letters(name).removesuffix("s") or name


def _similar_names(dataset: DomainDataset, counts: NDArray[np.int64]) -> Iterator[Problem]:
    """Names apart only by accents, separators, a plural or `.0`, or close and never together."""
    names = dataset.classes
    by_stem = defaultdict(list)
    for label, name in enumerate(names):
        by_stem[_stem(name)].append(label)
    pairs = {(labels[0], other) for labels in by_stem.values() for other in labels[1:]}
    partial = np.flatnonzero((counts == 0).any(axis=0))[:_MOST_NAMES_COMPARED].tolist()
    for position, first in enumerate(partial):
        for second in partial[position + 1 :]:
            a, b = _letters(names[first]), _letters(names[second])
            numbered = re.sub(r"\d", "", a) == re.sub(r"\d", "", b)
            apart = not (counts[:, first] * counts[:, second]).any()
            if apart and not numbered and SequenceMatcher(None, a, b).ratio() >= 0.75:
                pairs.add((first, second))
    for first, second in sorted(pairs):
        message = f"'{names[first]}' and '{names[second]}' are two classes; if one, rename either"
        yield Problem("similar-names", names[second], message)


def _small_classes(dataset: DomainDataset) -> Iterator[Problem]:
    units: dict[int, set[str]] = defaultdict(set)
    for entry, label in zip(dataset.entries, dataset.labels.tolist(), strict=True):
        if len(units[label]) < 2:
            units[label].add(entry.group or entry.file)
    for label, found in sorted(units.items()):
        if len(found) < 2 and label != UNLABELLED:
            name = dataset.classes[label]
            message = f"'{name}' has one image or one group: too few to split for validation"
            yield Problem("small-class", name, message)


def _straddling_groups(dataset: DomainDataset) -> Iterator[Problem]:
    splits = defaultdict(set)
    for entry in dataset.entries:
        if entry.group and entry.split:
            splits[entry.group].add(_side(entry.split))
    for group, sides in splits.items():
        if len(sides) > 1:
            message = f"the group '{group}' is in the splits {listing(sorted(sides))}"
            yield Problem("group-in-two-splits", group, message)


def _side(split: Split) -> str:
    return next(map(str, split), "")


def blank_problems(paths: Sequence[str], frame: Frame) -> list[Problem]:
    """For images that decode to nearly one colour. Deep ones may only lack their range."""
    sample = paths[:: len(paths) // _RANGES_READ + 1]
    ranges = list(filter(None, map(stored_range, sample)))
    if not ranges:
        return [Problem("blank", path, "decodes to nearly one colour") for path in paths]
    low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
    dark = frame.pixel_range is None and (high < 0.1 or 1 < high < 2**13)
    look = "black" if dark else "one colour"
    message = (
        f"this and {len(paths) - 1} more images decode to nearly {look}. "
        f"Their values run from about {low:g} to {high:g}: give the values of black and of white, "
        f"as in --pixel-range {low:g},{high:g} (the setting data.pixel_range)"
    )
    return [Problem("blank", paths[0], message)]


def copy_problems(dataset: DomainDataset, digests: NDArray[np.uint64]) -> Iterator[Problem]:
    """The same picture in two domains, splits or classes. A digest of 0 marks a broken file."""
    _, firsts, inverse = np.unique(digests, return_index=True, return_inverse=True)
    for row in np.flatnonzero((firsts[inverse] != np.arange(len(digests))) & (digests != 0)):
        first = firsts[inverse[row]]
        if across := _differences(dataset, first, row):
            message = (
                f"the same picture as {dataset.path(first)}, in another {' and '.join(across)}"
            )
            yield Problem("duplicate", dataset.path(row), message)


def leak_problems(tests: Sequence[str], leaked: NDArray[np.bool_]) -> Iterator[Problem]:
    """`leaked` marks those of the test images that a model also learns from."""
    if leaked.any():
        message = (
            f"{leaked.sum()} of the {len(tests)} test images are copies of images that are trained "
            "on or used for validation. A run leaves them out of its scores"
        )
        yield Problem("test-leak", tests[int(leaked.argmax())], message)


def near_copy_problems(
    dataset: DomainDataset, digests: NDArray[np.uint64], thumbnails: NDArray[np.uint8]
) -> Iterator[Problem]:
    """A picture that was resized or compressed again, in another domain or split.

    Within a domain and split they are not reported: a fixed camera's frames may all look alike.
    """
    from scipy.spatial import KDTree

    rows = np.unique(digests, return_index=True)[1]
    rows = rows[np.ptp(thumbnails, axis=(1, 2))[rows] >= _LEAST_CONTRAST]
    side = thumbnails.shape[1] // 4
    blocks = thumbnails[rows].reshape(-1, 4, side, 4, side).mean(axis=(2, 4)).reshape(-1, 16)
    gaps, neighbours = KDTree(blocks).query(blocks, _NEIGHBOURS, eps=1, distance_upper_bound=6)
    pairs = {(rows[i], rows[neighbours[i, k]]) for i, k in np.argwhere(np.isfinite(gaps))}
    for first, row in sorted({(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]}):
        across = _differences(dataset, first, row)
        change = thumbnails[first].astype(np.float32) - thumbnails[row]
        if set(across) - {"class"} and np.square(change).mean() < _NEAR_COPY_ERROR**2:
            other = f"{dataset.path(first)}, in another {' and '.join(across)}"
            yield Problem("duplicate", dataset.path(row), f"nearly the same picture as {other}")


def _differences(dataset: DomainDataset, a: np.integer, b: np.integer) -> list[str]:
    differs = {
        "class": dataset.labels[a] != dataset.labels[b],
        "domain": dataset.domains[a] != dataset.domains[b],
        "split": _side(dataset.entries[a].split) != _side(dataset.entries[b].split),
    }
    return [name for name in differs if differs[name]]
