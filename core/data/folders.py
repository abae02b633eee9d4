"""Reading domains, splits and classes from the names of folders."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from modekit.core.data.dataset import SPLIT_NAMES, Entry, Problem, Split, name_key
from modekit.core.data.walk import Folder
from modekit.core.errors import InputError, listing

Levels = Literal["domains", "classes"]


@dataclass(frozen=True)
class _Place:
    """A folder with images, and those names on its path that still await a meaning."""

    folder: Folder
    names: tuple[str, ...]
    split: Split = Split.NONE


def read_folders(
    root: Path,
    folders: Sequence[Folder],
    levels: Levels | None,
    model_classes: Collection[str],
    problems: list[Problem],
) -> tuple[list[Entry], str]:
    """The entries, and the layout in words. `levels` settles what the top folders are."""
    known = {name_key(name) for name in model_classes}
    places = [_Place(folder, folder.parts) for folder in folders if folder.images]
    places, wrapper = _unwrap(list(_tidy(places, 0, levels == "domains")), levels, known)
    levels = levels or _guess_levels(root, places, known)
    depth = 2 if levels == "domains" else 1
    entries: list[Entry] = []
    for place in places:
        if len(place.names) < depth:
            message = f"{len(place.folder.images)} images lie in no class folder; left out"
            problems.append(Problem("unlabelled", str(root.joinpath(*place.folder.parts)), message))
            continue
        label = place.names[depth - 1]
        domain = place.names[0] if levels == "domains" else wrapper or root.resolve().name
        files = map(place.folder.file, place.folder.images)
        entries += (Entry(file, label, domain, place.split) for file in files)
    if not entries:
        raise InputError(
            f"{root} has images, but none in a class folder. Sort them into <class>/ or "
            "<domain>/<class>/ folders, or give a CSV table with the columns path and label."
        )
    splits = " with split folders" if any(place.split for place in places) else ""
    return entries, ("<domain>/<class>/" if levels == "domains" else "<class>/") + splits


def _children(places: list[_Place], level: int) -> dict[str, list[_Place]]:
    children = defaultdict(list)
    for place in places:
        if len(place.names) > level:
            children[place.names[level]].append(place)
    return children


def _without(place: _Place, level: int, split: Split = Split.NONE) -> _Place:
    names = place.names[:level] + place.names[level + 1 :]
    return replace(place, names=names, split=place.split | split)


def _tidy(places: list[_Place], level: int, top_is_domains: bool) -> Iterator[_Place]:
    """Drop the levels that name neither a domain nor a class: splits, `images`, `photo/photo`."""
    yield from (place for place in places if len(place.names) == level)
    children = _children(places, level)
    if not children:
        return
    below = [place for group in children.values() for place in group]
    keys = {name_key(name) for name in children}
    # A class may be called "train". Splits have only splits beside them, and folders below.
    nested = any(_children(group, level + 1) for group in children.values())
    domains = level == 0 and top_is_domains and all(len(place.names) < 3 for place in below)
    if nested and not domains and keys <= {*SPLIT_NAMES, "full"}:
        flattened = [
            _without(place, level, SPLIT_NAMES.get(name_key(name), Split.NONE))
            for name, group in children.items()
            if name_key(name) != "full" or "train" not in keys  # "full" repeats the others
            for place in group
        ]
        yield from _tidy(flattened, level, False)
    elif nested and level and keys in ({"images"}, {name_key(below[0].names[level - 1])}):
        yield from _tidy([_without(place, level) for place in below], level, False)
    else:
        for group in children.values():
            yield from _tidy(group, level + 1, False)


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
    if len(seen) == 1 and not known & seen.keys():  # cat/images/, dog/images/
        return "classes"
    shared = {child for child, count in seen.items() if count > 1} | known
    if 2 * sum(seen[child] for child in shared) >= seen.total():
        return "domains"
    raise InputError(
        f"The layout of {root} is ambiguous: {listing(nested, 4)} hold folders "
        f"({listing(sorted(seen), 4)}), but share too few of their names to be domains with the "
        "same classes. Add --layout classes if the top folders are the classes, or "
        "--layout domains if they are the domains."
    )
