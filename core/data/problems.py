"""The faults of a data set that would otherwise go unnoticed."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from difflib import SequenceMatcher

import numpy as np
from numpy.typing import NDArray

from modekit.core.data.dataset import DomainDataset, Problem, Split, name_key
from modekit.core.errors import listing

_MOST_NAMES_COMPARED = 300
_NEIGHBOURS = 4
_LEAST_CONTRAST, _NEAR_COPY_ERROR = 32, 1.5  # in grey levels of a thumbnail


def index_problems(dataset: DomainDataset) -> list[Problem]:
    """What shows in the names and counts alone."""
    counts = dataset.counts()
    return [
        *dataset.problems,
        *_missing_classes(dataset, counts),
        *_similar_names(dataset, counts),
        *_small_classes(dataset),
        *_straddling_groups(dataset),
    ]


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
        if len(found) < 2:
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
