"""Reading domains, splits and classes from the names of folders."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Literal

from modekit.core.data.classes import ClassMap
from modekit.core.data.dataset import Entry, NoLabelsError, Problem
from modekit.core.data.doubts import (
    doubts_of_classes,
    doubts_of_domains,
    empty_classes,
    sharing_no_class,
)
from modekit.core.data.names import (
    SPLIT_NAMES,
    Split,
    beside_split,
    is_container,
    is_date,
    name_key,
    split_in,
    split_named,
)
from modekit.core.data.walk import Folder
from modekit.core.errors import InputError, listing

Levels = Literal["domains", "classes"]


@dataclass(frozen=True)
class _Place:
    """A folder with images, and those names on its path that still await a meaning."""

    folder: Folder
    names: tuple[str, ...]
    split: Split = Split.NONE


_LeftOut = list[tuple[list[_Place], str]]  # each stray folder, with the reason
_BESIDE_SPLITS = "lie beside the folder with the splits; left out"


def read_folders(
    root: Path,
    folders: Sequence[Folder],
    levels: Levels | None,
    model_classes: Collection[str],
    class_map: ClassMap,
    problems: list[Problem],
) -> tuple[list[Entry], str]:
    """The entries, and the layout in words. `levels` settles what the top folders are."""
    known = {name_key(name) for name in model_classes}
    places = [_Place(folder, folder.parts) for folder in folders if folder.images]
    left_out: _LeftOut = []
    places = list(_tidy(places, 0, levels, left_out))
    if levels is None:
        places = _leave_out(places, _beside_split_folder(places), _BESIDE_SPLITS, left_out)
    places, wrapper = _unwrap(places, levels, known)
    guessed, levels = levels is None, levels or _guess_levels(root, places, known)
    depth = 2 if levels == "domains" else 1
    if guessed and levels == "domains":
        strays = list(filter(is_container, sharing_no_class(_classes_by_top(places))))
        places = _leave_out(places, strays, "are in no class of a domain; left out", left_out)
    for group, why in left_out:
        top = os.path.commonpath([root.joinpath(*place.folder.parts) for place in group])
        count = sum(len(place.folder.images) for place in group)
        problems.append(Problem("stray-folder", top, f"{count} images {why}"))
    entries: list[Entry] = []
    sole_domain = wrapper or root.resolve().name
    for place in places:
        if len(place.names) < depth:
            message = f"{len(place.folder.images)} images lie in no class folder; left out"
            problems.append(Problem("unlabelled", str(root.joinpath(*place.folder.parts)), message))
            continue
        label, split = place.names[depth - 1], place.split
        domain = place.names[0] if levels == "domains" else sole_domain
        prefix = place.folder.file("")
        entries += [Entry(prefix + name, label, domain, split) for name in place.folder.images]
    paths = {place.names[depth - 1 :] for place in places if len(place.names) >= depth}
    classes = {path[0] for path in paths}
    settled = not guessed or bool(known & set(map(name_key, classes)))
    if not classes or (not settled and _name_no_class(classes)):
        beside = f" ({listing(sorted(classes))} are no classes)" * bool(classes)
        raise NoLabelsError(
            f"{root} has images, but none in a class folder{beside}. Sort them into <class>/ or "
            "<domain>/<class>/ folders, or give a CSV table with the columns path and label."
        )
    if not settled:
        problems += doubts_of_classes(root, paths, levels, class_map)
    problems += empty_classes(root, folders, classes)
    if guessed and levels == "domains":
        problems += doubts_of_domains(root, _classes_by_top(places))
    splits = " with split folders" if any(place.split for place in places) else ""
    return entries, ("<domain>/<class>/" if levels == "domains" else "<class>/") + splits


def _name_no_class(names: set[str]) -> bool:
    return all(map(split_named if len(names) > 1 else is_container, names))


def _children(places: list[_Place], level: int) -> dict[str, list[_Place]]:
    children = defaultdict(list)
    for place in places:
        if len(place.names) > level:
            children[place.names[level]].append(place)
    return children


def _classes_by_top(places: list[_Place]) -> dict[str, set[str]]:
    tops = _children(places, 0).items()
    return {name: set(map(name_key, _children(group, 1))) for name, group in tops}


def _beside_split_folder(places: list[_Place]) -> list[str]:
    """Where one top folder holds splits of classes: the others, if they have none of those."""
    tops, classes = _children(places, 0), _classes_by_top(places)
    split = [name for name, group in tops.items() if all(place.split for place in group)]
    others = [name for name, group in tops.items() if not any(place.split for place in group)]
    if len(split) != 1 or len(others) + 1 != len(tops) or len(own := classes[split[0]]) < 2:
        return []
    return [] if any(own & classes[name] for name in others) else others


def _leave_out(places: list[_Place], tops: list[str], why: str, left_out: _LeftOut) -> list[_Place]:
    children = _children(places, 0)
    left_out += ((children[name], why) for name in tops)
    return [place for place in places if not (place.names and place.names[0] in tops)]


def _without(place: _Place, level: int, split: Split = Split.NONE) -> _Place:
    names = place.names[:level] + place.names[level + 1 :]
    return replace(place, names=names, split=place.split | split)


def _tidy(
    places: list[_Place], level: int, top: Levels | None, left_out: _LeftOut
) -> Iterator[_Place]:
    """Drop the levels that name neither a domain nor a class: splits, `images`, `photo/photo`.

    `top` is what the user has said that this level is.
    """
    yield from (place for place in places if len(place.names) == level)
    children = _children(places, level)
    if not children:
        return
    below = [place for group in children.values() for place in group]
    keys = {name_key(name) for name in children}
    nested = any(len(place.names) > level + 1 for place in below)
    domains = top == "domains" and all(len(place.names) < 3 for place in below)
    if nested and not domains and (splits := _splits(children, level, top)):
        for name in sorted(children.keys() - splits.keys()):
            full = name_key(name) == "full"
            why = "repeat the other splits" if full else f"lie beside the splits {listing(splits)}"
            way_out = "" if full or level else " (--layout domains takes all as domains)"
            left_out.append((children[name], f"{why}; left out{way_out}"))
        flattened = [
            _without(place, level, split)
            for name, split in splits.items()
            for place in _unrepeated(children[name], level)
        ]
        yield from _tidy(_unsorted_as_loose(flattened, level), level, None, left_out)
    elif nested and level and keys in ({"images"}, {name_key(below[0].names[level - 1])}):
        yield from _tidy([_without(place, level) for place in below], level, None, left_out)
    else:
        for group in children.values():
            yield from _tidy(group, level + 1, None, left_out)


def _splits(children: dict[str, list[_Place]], level: int, top: Levels | None) -> dict[str, Split]:
    """Those of these folders that are splits, if this is the level of the splits."""
    keys = {name_key(name) for name in children}
    if keys <= {*SPLIT_NAMES, "full"}:  # VLCS's "full" repeats its train and its test
        kept = [name for name in children if name_key(name) != "full" or "train" not in keys]
        return {name: split_in(name) for name in kept}
    splits = {name: split for name in children if (split := split_named(name))}
    if len(set(splits.values())) < 2:  # seg_train and seg_test
        splits = {name: split for name in children if (split := split_in(name))}
    if len(set(splits.values())) < 2 or len(set(map(beside_split, splits))) > 1:
        return {}
    if top == "domains" or (top and len(splits) < len(children)):
        return {}
    # Classes may be called "train" and "test". Splits hold the same folders, or none.
    inside = [_children(_unrepeated(children[name], level), level + 1) for name in splits]
    names = [set(map(name_key, folders)) for folders in inside if folders]
    shared = len(names) == 1 or any(a & b for a, b in combinations(names, 2))
    return splits if shared or len(splits) == len(children) else {}


def _unsorted_as_loose(places: list[_Place], level: int) -> list[_Place]:
    """`test/images/` beside the classes of `train/` holds images without labels."""
    trained = _children([place for place in places if Split.TRAIN in place.split], level)

    def is_unsorted(place: _Place) -> bool:
        name = place.names[-1] if len(place.names) == level + 1 else ""
        return len(trained) > 1 and name not in trained and is_container(name)

    return [_without(place, level) if is_unsorted(place) else place for place in places]


def _unrepeated(places: list[_Place], level: int) -> list[_Place]:
    """`seg_train/seg_train/` as `seg_train/`, which is how unzipping doubles it."""
    doubled = all(place.names[level + 1 : level + 2] == (place.names[level],) for place in places)
    return [_without(place, level) for place in places] if doubled else places


def _unwrap(
    places: list[_Place], levels: Levels | None, known: set[str]
) -> tuple[list[_Place], str]:
    """Step into folders that only wrap the rest, as unzipping leaves them."""
    wrapper = ""
    while len(children := _children(places, 0)) == 1:
        [(name, inside)] = children.items()
        if name_key(name) in known or not _children(inside, 2 if levels == "domains" else 1):
            break
        wrapper = wrapper if name_key(name) == "images" else name
        places = [_without(place, 0) for place in places]
    return places, wrapper


def _guess_levels(root: Path, places: list[_Place], known: set[str]) -> Levels:
    tops = _children(places, 0)
    if known and tops and {name_key(name) for name in tops} <= known:
        return "classes"
    nested = {}
    for name, group in tops.items():
        loose = sum(len(place.folder.images) for place in group if len(place.names) == 1)
        if 2 * loose < sum(len(place.folder.images) for place in group):
            nested[name] = {name_key(child) for child in _children(group, 1)}
    if not nested:
        return "classes"
    seen = Counter(child for children in nested.values() for child in children)
    if len(seen) == 1 and not known & seen.keys():
        [(child, count)] = seen.items()
        everywhere = count == len(tops) > 1 and not known & set(map(name_key, tops))
        passage = is_container(child) or is_date(child)  # cat/images/, dog/images/
        return "domains" if everywhere and not passage else "classes"
    shared = {child for child, count in seen.items() if count > 1} | known
    if 2 * sum(seen[child] for child in shared) >= seen.total():
        return "domains"
    raise InputError(
        f"The layout of {root} is ambiguous: {listing(nested, 4)} hold folders "
        f"({listing(sorted(seen), 4)}), but share too few of their names to be domains with the "
        "same classes. Add --layout classes if the top folders are the classes, or "
        "--layout domains if they are the domains."
    )
