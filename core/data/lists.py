"""Official split lists: `<domain>_train.txt` and the like, with lines of `path label`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from modekit.core.data.dataset import Entry, Problem
from modekit.core.data.names import SPLIT_NAMES, Split, domain_key, text_key
from modekit.core.data.records import ENCODING_REMEDY
from modekit.core.data.walk import Folder
from modekit.core.errors import InputError, listing
from modekit.core.files import read_text

_NAME = re.compile(rf"(.+)_({'|'.join(SPLIT_NAMES)})(?:_kfold)?\.txt", re.IGNORECASE)
_LINE = re.compile(r"(.*\S)\s+(\d+)")


@dataclass(frozen=True)
class SplitList:
    path: Path
    domain: str
    split: Split
    encoding: str | None

    def lines(self) -> Iterator[tuple[str, int]]:
        """Each listed path, with forward slashes, and its number for the class."""
        text = read_text(self.path, self.encoding, ENCODING_REMEDY)
        for number, line in enumerate(text.splitlines(), 1):
            if match := _LINE.fullmatch(line.strip()):
                yield match[1].replace("\\", "/"), int(match[2])
            elif line.strip():
                raise InputError(
                    f"{self.path}, line {number}: expected a path and a class number, "
                    f"and found {line[:80]!r}."
                )


def is_list_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def find_lists(root: Path, folders: Sequence[Folder], encoding: str | None) -> list[SplitList]:
    lists = [
        SplitList(root / folder.file(name), match[1], SPLIT_NAMES[match[2].lower()], encoding)
        for folder in folders
        for name in folder.others
        if (match := _NAME.fullmatch(name)) and not (root / folder.file(name)).is_fifo()
    ]
    repeats = Counter((domain_key(found.domain), found.split) for found in lists)
    places = sorted({found.path.parent for found in lists})
    if len(places) > 1 and max(repeats.values()) > 1:
        raise InputError(
            f"{root} has split lists in several folders: {listing(places)}. "
            "Choose one with --lists FOLDER, or use none with --lists none."
        )
    return lists


def entries_of_lists(lists: Sequence[SplitList]) -> list[Entry]:
    """The images that lists point to, where the lists lie apart from them."""
    entries: dict[str, Entry] = {}
    for found in lists:
        for listed, _ in found.lines():
            path = found.path.parent.absolute() / listed
            entry = entries.get(str(path)) or Entry(str(path), path.parent.name, found.domain)
            entries[str(path)] = entry._replace(split=entry.split | found.split)
    return list(entries.values())


def apply_lists(
    root: Path, entries: list[Entry], lists: Sequence[SplitList], problems: list[Problem]
) -> list[Entry]:
    """Give the images of each listed domain their splits, and leave out those not listed.

    Lines are matched by their last names alone, since lists in circulation hold the paths of
    other machines. Classes come from the folders, so it does not matter how a list numbers them.
    """
    by_domain = defaultdict(list)
    for entry in entries:
        by_domain[entry.domain].append(entry)
    domains = {domain_key(domain) for domain in by_domain}
    strays = [found for found in lists if domain_key(found.domain) not in domains]
    stops = len(strays) == len(lists)
    for found in strays:
        message = f"not used, as '{found.domain}' is none of the domains {listing(by_domain)}"
        message += ". Name it after its domain, or add --lists none" * stops
        problems.append(Problem("unused-table", str(found.path), message, stops))
    kept = []
    for domain, own in by_domain.items():
        own_lists = [found for found in lists if domain_key(found.domain) == domain_key(domain)]
        if not own_lists:
            kept += own
            continue
        splits = _listed_splits(own, own_lists, problems)
        listed = [
            entry._replace(split=split) for entry, split in zip(own, splits, strict=True) if split
        ]
        if not listed:
            raise InputError(
                f"{own_lists[0].path} lists none of the images of {domain}. "
                "To use the folders alone, add --lists none."
            )
        if len(listed) < len(own):
            first = own[splits.index(Split.NONE)].file
            message = (
                f"this and {len(own) - len(listed) - 1} more images of {domain} are in no split "
                "list; left out (--lists none takes all)"
            )
            problems.append(Problem("unlisted", str(root / first), message))
        kept += listed
    return kept


def _tail(path: str, names: int) -> str:
    return text_key("/".join(path.split("/")[-names:]))


def _listed_splits(
    entries: list[Entry], lists: Sequence[SplitList], problems: list[Problem]
) -> list[Split]:
    # Class folder and file name identify an image, unless split folders repeat them.
    for names in (2, 3, 4):
        rows = {_tail(entry.file, names): row for row, entry in enumerate(entries)}
        if len(rows) == len(entries):
            break
    splits = [Split.NONE] * len(entries)
    for found in lists:
        absent = []
        numbers = defaultdict(set)
        for listed, number in found.lines():
            row = rows.get(_tail(listed, names))
            if row is None:
                absent.append(listed)
            else:
                splits[row] |= found.split
                numbers[entries[row].label].add(number)
        if absent:
            message = f"{len(absent)} listed images were not found: {listing(absent, 3)}"
            problems.append(Problem("missing-file", str(found.path), message))
        if mixed := [label for label, used in numbers.items() if len(used) > 1]:
            message = f"several numbers stand for {listing(mixed)}; the folders' labels are used"
            problems.append(Problem("label-conflict", str(found.path), message))
    return splits
