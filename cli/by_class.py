"""Scores by class, as every command shows them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from modekit.cli.show import between, percent, say, scored, table

if TYPE_CHECKING:
    from modekit.core.evaluation.operating_point import PointScores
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


def show_point(scores: "PointScores", where: str) -> None:
    """A file's operating point, and what it does on some images."""
    rule = scores.rule
    place = (
        f"on images like the labelled ones of {rule.site}" if rule.site else "at the sources only"
    )
    say(f"It predicts {rule.label} from a probability of {rule.threshold:.6g}.")
    if rule.recall:
        say(
            f"That assures a recall of {percent(rule.recall)}, with {percent(rule.confidence)} "
            f"confidence, {place}."
        )
    else:
        say(f"That costs least where a miss is worth {rule.cost:g} false alarms, {place}.")
    say(f"{where}:")
    if scores.recall is not None:
        found = scored(scores.recall, scores.recall_interval)
        say(f"  Recall: {found} of {scores.images} images")
    if scores.false_alarms is not None:
        found = scored(scores.false_alarms, scores.false_alarms_interval)
        say(f"  False alarms: {found} of {scores.others} other images")
    if scores.useless:
        say("The rule is useless: it flags nearly everything, or does no better than chance.")
