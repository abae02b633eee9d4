"""Scores by class, as every command shows them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from modekit.cli.show import between, percent, say, table

if TYPE_CHECKING:
    from modekit.core.scores import ClassScore

_MOST_NAMED = 3


def show_classes(
    scores: Mapping[str, "ClassScore"],
    before: Mapping[str, "ClassScore"] | None = None,
    most: int | None = 20,
) -> None:
    """Of more than `most` classes, those with the lowest recall. `before` is another model's."""
    names = list(scores)
    if most and len(names) > most:
        names.sort(key=lambda name: 2 if (recall := scores[name].recall) is None else recall)
    rows = [
        [
            name,
            (own := scores[name]).images,
            percent(own.precision),
            *([percent(before[name].recall)] if before else []),
            percent(own.recall),
            between(own.recall_interval),
            "-" if own.confused_with is None else f"{own.confused_with} ({own.confused})",
        ]
        for name in names[:most]
    ]
    recalls = ["recall before", "recall"] if before else ["recall"]
    table(["class", "images", "precision", *recalls, "95% interval", "most often taken for"], rows)
    if len(rows) < len(names):
        say(f"These are the {most} of {len(names)} classes with the lowest recall. See --json.")


def name_missed(scores: Mapping[str, "ClassScore"], where: str = "") -> bool:
    """A line for each class that is mostly missed, and whether there is one."""
    from modekit.core.scores import mostly_missed

    missed = mostly_missed(scores)
    for name in missed[:_MOST_NAMED]:
        own = scores[name]
        taken = f", {own.confused} of them as {own.confused_with}" if own.confused else ""
        count = f"{own.images - own.found} of {own.images} images"
        say(f"It misses most of {name}{where and ' ' + where}: {count}{taken}.")
    if len(missed) > _MOST_NAMED:
        say(f"In all, {len(missed)} classes are mostly missed.")
    return bool(missed)
