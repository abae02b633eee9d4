"""From labels to classes: the option `classes`, and the labels that need it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from modekit.core.console import command_line
from modekit.core.data.dataset import Entry, Problem
from modekit.core.data.names import name_key, words
from modekit.core.errors import InputError, listing

_NO_VALUE = frozenset({"nan", "null", "n/a", "na", "<na>", "?", "-", "--"})
_NO_LABEL = re.compile(
    r"(un|not)(labell?ed|sorted|classified|annotated|tagged)(images|data)?|(no|to)label"
)


@dataclass(frozen=True)
class ClassMap:
    """The class of some values. An empty value is a blank cell, and an empty class is none.

    In a value `*` stands for any text, and as a class for the value itself.
    """

    pairs: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, given: str | Mapping[str, str] | None) -> "ClassMap":
        if not isinstance(given, str):
            return cls({str(value): str(name or "") for value, name in (given or {}).items()})
        cells = next(csv.reader([" ".join(given.splitlines())], skipinitialspace=True), [])
        parts = [cell.rpartition("=") for cell in cells]
        if not parts or not all(equals for _, equals, _ in parts):
            raise InputError(f"--classes {given}: give pairs, as in 0=sound,1=cracked.")
        return cls({value.strip(): name.strip() for value, _, name in parts})

    def get(self, label: str) -> str | None:
        """None if no pair speaks of it. A value in full goes before one with a `*`."""
        for value in sorted(self.pairs, key=lambda value: "*" in value):
            pattern = ".*".join(map(re.escape, name_key(value).split("*")))
            if bool(label) == bool(value) and re.fullmatch(pattern, name_key(label), re.DOTALL):
                return label if self.pairs[value] == "*" else self.pairs[value]
        return None

    def option(self, more: Mapping[str, str]) -> str:
        """The flag with these pairs added, to be pasted."""
        line, pairs = io.StringIO(), {**self.pairs, **more}
        csv.writer(line).writerow(f"{value}={name}" for value, name in pairs.items())
        text = command_line([line.getvalue().rstrip()])
        return f'--classes "{text}"' if text.startswith("=") else f"--classes {text}"  # for zsh

    def ask(self, values: Collection[str]) -> str:
        """The two ways to settle these values."""
        out, kept = (self.option(dict.fromkeys(values, name)) for name in ("", "*"))
        return f"To leave those images out, add {out} ; to train on them as they are, add {kept}"


def map_classes(
    entries: list[Entry], classes: ClassMap, known: Collection[str], keep_unlabelled: bool
) -> tuple[list[Entry], list[Problem], frozenset[str]]:
    """The entries with their classes, what was left out, and the classes that the user named.

    A number is also the `known` class that has leading zeros, which spreadsheets drop.
    """
    counts = Counter(entry.label for entry in entries)
    given = {label: name for label in counts if (name := classes.get(label)) is not None}
    numbers = Counter(name.lstrip("0") for name in known if name.isdecimal())
    padded = {n.lstrip("0"): n for n in known if n.isdecimal() and numbers[n.lstrip("0")] == 1}
    names = {
        label: padded.get(name_key(label).lstrip("0"), label)
        for label in counts
        if name_key(label).isdecimal()
    } | given
    if any(label != name for label, name in names.items()):
        entries = [entry._replace(label=names.get(entry.label, entry.label)) for entry in entries]
    problems = [
        Problem("unlabelled", label, f"{counts[label]} images have no class by --classes; left out")
        for label, name in given.items()
        if label and not name and not keep_unlabelled
    ]
    if problems and not (entries := [entry for entry in entries if entry.label]):
        raise InputError("--classes leaves no image with a class.")
    if not known:
        for value in filter(None, classes.pairs):
            if all(ClassMap({value: ""}).get(label) is None for label in counts):
                message = f"--classes names it, but the labels are {listing(sorted(counts))}"
                problems.append(Problem("doubtful-label", value, message))
    return entries, problems, frozenset(map(name_key, given.values()))


def doubts_of_labels(
    place: str, labels: Collection[str], named: Collection[str], classes: ClassMap
) -> Iterator[Problem]:
    """Labels that may mean no class, or several. The user has settled those that are `named`."""
    keys = set(map(name_key, labels))
    scale = keys <= {"-1", "1", "+1"} or "-2" in keys
    void, joined = list[str](), list[str]()
    for label in sorted(label for label in labels if name_key(label) not in named):
        key = name_key(label)
        if is_void(label) or (key == "-1" and not scale):
            void.append(label)
        elif _is_joined(key, keys):
            joined.append(label)
    if void or joined:
        doubts = [f"{listing(map(repr, void), 5)} may mean no label"] * bool(void)
        doubts += [f"{listing(map(repr, joined), 3)} may be several labels"] * bool(joined)
        values = [*void, *(next((f"*{s}*" for s in "|;" if s in j), j) for j in joined)]
        message = f"{', and '.join(doubts)}. An image needs one class. {classes.ask(values)}"
        yield Problem("doubtful-label", place, message, stops=True)


def is_void(label: str) -> bool:
    """Whether this is how a program or a labelling tool says that there is no label."""
    return name_key(label) in _NO_VALUE or bool(_NO_LABEL.fullmatch("".join(words(label))))


def _is_joined(key: str, keys: set[str]) -> bool:
    for sign in "|;,+/& ":
        parts = [part.strip() for part in key.split(sign)]
        if len(parts) > 1 and all(parts) and (sign in "|;" or keys.issuperset(parts)):
            return True
    return False
