"""Signs that the folders were taken for what they are not."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from modekit.core.data.classes import ClassMap, is_void
from modekit.core.data.dataset import Problem
from modekit.core.data.names import (
    ALSO_CLASSES,
    Split,
    is_container,
    is_date,
    is_site,
    name_key,
    split_in,
    split_named,
)
from modekit.core.data.walk import Folder
from modekit.core.errors import listing

_MANY_CLASSES = 6


def doubts_of_classes(
    root: Path, paths: Collection[Sequence[str]], levels: str, classes: ClassMap
) -> Iterator[Problem]:
    """Each of `paths` has a class's folder, and the folders below it. `levels` were guessed."""
    below: dict[str, set[str]] = defaultdict(set)
    for name, *deeper in paths:
        if classes.get(name) is None:
            below[name].update(map(name_key, deeper[:1]))
    names = sorted(below)
    splits = [name for name in names if split_named(name)]
    vehicle = list(map(name_key, splits)) == ["train"] and len(names) >= _MANY_CLASSES
    verdict = "invalid" in map(name_key, names)
    plain = [n for n in names if n not in splits and name_key(n) not in ALSO_CLASSES]
    suspects = {
        "splits": [] if vehicle or verdict else splits,
        "folders that only hold files": [n for n in plain if is_container(n) and not is_void(n)],
        "sites with one class each, or batches": [name for name in names if is_site(name)],
        "dates": [name for name in names if is_date(name) and len(name) > len("2000")],
    }
    confirm = f"if they are classes, add --layout {levels}"
    for kind, found in suspects.items():
        if found:
            way_out = "Give the labels in a table with the columns path and label"
            if len(names) - len(found) > 1:
                way_out = f"To leave them out, add {classes.option(dict.fromkeys(found, ''))}"
            message = (
                f"the classes {listing(found, 5)} are named like {kind}. {way_out} ; {confirm}"
            )
            yield Problem("layout", str(root), message, stops=True)
    if len(names) > 1 and len(shared := set.intersection(*below.values())) > 1:
        message = (
            f"every class ({listing(names, 3)}) holds the folders {listing(sorted(shared), 3)}. "
            "If those are the classes, give a folder one level down, or a table; if not, add "
            f"--layout {levels}"
        )
        yield Problem("layout", str(root), message, stops=True)


def empty_classes(root: Path, folders: Sequence[Folder], classes: set[str]) -> Iterator[Problem]:
    """Folders beside those of the classes that have nothing in them, here or elsewhere."""
    homes = {f.parts[:-1] for f in folders if f.images and f.parts and f.parts[-1] in classes}
    known = set(map(name_key, classes))
    for folder in folders:
        if folder.parts and not folder.images and folder.parts[:-1] in homes:
            path = root.joinpath(*folder.parts)
            with suppress(OSError):
                new = name_key(path.name) not in known and not is_container(path.name)
                if new and not any(path.glob("[!.]*")):
                    yield Problem("missing-class", str(path), "an empty folder, so it is no class")


def sharing_no_class(domains: Mapping[str, set[str]]) -> list[str]:
    """The domains whose classes no other has, where some do share theirs."""
    seen = Counter(name for classes in domains.values() for name in classes)
    apart = [name for name, own in domains.items() if own and all(seen[key] == 1 for key in own)]
    return sorted(apart) if max(seen.values(), default=0) > 1 else []


def doubts_of_domains(root: Path, domains: Mapping[str, set[str]]) -> Iterator[Problem]:
    """`domains` has the classes of each."""
    for name in sharing_no_class(domains):
        own = listing(sorted(domains[name]), 3)
        message = (
            f"taken for a domain, but no other has its classes ({own}). Move it away; "
            "if it is a domain, add --layout domains"
        )
        yield Problem("layout", str(root / name), message, stops=True)
    found = sorted(name for name in domains if split_in(name))
    if any(split_in(name) != Split.TRAIN or split_named(name) for name in found):
        message = (
            f"the domains {listing(found, 5)} are named like splits, but would be trained on. "
            "Lay splits out as <domain>/<split>/<class>/. If they are none, add --layout domains"
        )
        yield Problem("layout", str(root), message, stops=True)
