"""The faults of a data set that would otherwise go unnoticed."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

import numpy as np
from numpy.typing import NDArray

from modekit.core.data.classes import ClassMap
from modekit.core.data.dataset import DomainDataset, Problem
from modekit.core.data.names import Split, is_text, name_key, words
from modekit.core.errors import listing
from modekit.core.images import Frame, dropped_content, stored_range
from modekit.core.scores import UNLABELLED, Integers

_MOST_NAMES_COMPARED = 300
_CROWD = 20  # near copies of one scene
_RANGES_READ = 32
_ONE_PICTURE = (".jpg", ".jpeg", ".bmp")
_MIRRORED = (
    *({"left", "right"}, {"l", "r"}, {"east", "west"}, {"cw", "ccw"}, {"b", "d"}, {"p", "q"}),
    *({"clockwise", "counterclockwise"}, {"clockwise", "anticlockwise"}),
)


def index_problems(dataset: DomainDataset, flip: bool = True) -> list[Problem]:
    """What shows in the names and counts alone. `flip` says whether training mirrors images."""
    counts = dataset.counts()
    return [
        *dataset.problems,
        *name_problems(dataset),
        *_class_count(dataset),
        *_missing_classes(dataset, counts),
        *_classes_by_split(dataset),
        *(mirrored_classes(dataset.classes) if flip else ()),
        *_similar_names(dataset, counts),
        *_small_classes(dataset),
        *_straddling_groups(dataset),
    ]


def name_problems(dataset: DomainDataset) -> Iterator[Problem]:
    for kind, names in (("class", dataset.classes), ("domain", dataset.domain_names)):
        for name in names:
            if not is_text(name):
                message = f"this {kind}'s name is not UTF-8, so no model can store it; rename it"
                yield Problem("bad-name", name, message, stops=True)


def _class_count(dataset: DomainDataset) -> Iterator[Problem]:
    if len(dataset.classes) == 1:
        yield Problem("one-class", dataset.classes[0], only_class(dataset), stops=True)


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
                if side == "validation":
                    if label in dataset.labels[trains]:
                        message = f"'{name}' has no validation image, so some are set aside"
                        yield Problem("missing-class", name, message)
                    continue
                message = f"'{name}' has no training image"
                if (
                    stops := label in dataset.labels[validates]
                    and name_key(name) not in dataset.named
                ):
                    message += f". {ClassMap(dataset.class_map).ask([name])}"
                yield Problem("missing-class", name, message, stops)
        elif side == "training" and len(dataset):
            yield Problem("missing-class", str(dataset.root), "no image is in a training split")


def mirrored_classes(classes: Sequence[str]) -> Iterator[Problem]:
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
        signs = name[len(name.rstrip("+-")) :] + "".join(re.findall(r"\d\W\d", name))  # A+, 1.5
        return _letters(name).removesuffix("s") + signs or name


def _similar_names(dataset: DomainDataset, counts: NDArray[np.int64]) -> Iterator[Problem]:
    """Names apart only by accents, separators, a plural or zeros, or close and never together."""
    names, classes = dataset.classes, ClassMap(dataset.class_map)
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
        rare, common = (names[i] for i in sorted((second, first), key=lambda i: counts[:, i].sum()))
        if not {name_key(rare), name_key(common)} <= dataset.named:
            one, two = {rare: common}, dict.fromkeys((rare, common), "*")
            message = (
                f"'{names[first]}' and '{names[second]}' are two classes. If they are one, add "
                f"{classes.option(one)} ; if two, add {classes.option(two)}"
            )
            yield Problem("similar-names", names[second], message, stops=True)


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
            message += ". Its images beside those that train stay out of every score"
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
    who = f"this and {len(paths) - 1} more images decode" if len(paths) > 1 else "decodes"
    message = (
        f"{who} to nearly {look}. "
        f"The values run from about {low:g} to {high:g}: give the values of black and of white, "
        f"as in --pixel-range {low:g},{high:g} (the setting data.pixel_range)"
    )
    return [Problem("blank", paths[0], message)]


def content_problems(paths: Sequence[str], most: int | None = None) -> Iterator[Problem]:
    """For files with frames or bands that are not read. It opens up to `most` of them."""
    layered = [path for path in paths if not path.lower().endswith(_ONE_PICTURE)]
    for path in layered[:: len(layered) // most + 1 if most else 1]:
        if content := dropped_content(path):
            read = "the first three" if content.endswith("bands") else "the first"
            yield Problem("unread-content", path, f"has {content}, and only {read} can be read")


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
            f"{leaked.sum()} of the {len(tests)} test images are copies or near copies of images "
            "that are trained on or used for validation. A run leaves them out of its scores"
        )
        yield Problem("test-leak", tests[int(leaked.argmax())], message)


def near_copy_problems(
    dataset: DomainDataset, digests: NDArray[np.uint64], scenes: Integers
) -> Iterator[Problem]:
    """`scenes` has a number for each image, which its near copies share."""
    firsts = np.unique(scenes, return_index=True)[1][scenes]
    rows = np.flatnonzero(digests != digests[firsts])
    across = rows[dataset.domains[rows] != dataset.domains[firsts[rows]]]
    for row in across:
        other = f"{dataset.path(firsts[row])}, in another domain"
        yield Problem("duplicate", dataset.path(row), f"nearly the same picture as {other}")
    if len(rows := np.setdiff1d(rows, across)):
        message = (
            f"{len(rows)} images are near copies of others, as this is of "
            f"{dataset.path(firsts[rows[0]])}. They stay on one side of the split. For frames that "
            "differ more, give groups with --group-by"
        )
        yield Problem("near-copy", dataset.path(rows[0]), message)
    crowded = np.bincount(scenes)[scenes] >= _CROWD
    for label in np.setdiff1d(dataset.labels[crowded], UNLABELLED):
        name, members = dataset.classes[label], dataset.labels == label
        own = np.unique(digests[members], return_index=True)[1]
        most = np.bincount(scenes[members][own]).max()
        if most >= _CROWD and 2 * most > len(own):
            message = (
                f"{most} of the {len(own)} pictures of '{name}' are near copies of each other, so "
                "few or none can validate it. Add images of other scenes; if they are different "
                "objects before a fixed camera, add --set data.near_copies=false"
            )
            yield Problem("near-copy", name, message, stops=True)


def _differences(dataset: DomainDataset, a: np.integer, b: np.integer) -> list[str]:
    differs = {
        "class": dataset.labels[a] != dataset.labels[b],
        "domain": dataset.domains[a] != dataset.domains[b],
        "split": _side(dataset.entries[a].split) != _side(dataset.entries[b].split),
    }
    return [name for name in differs if differs[name]]
