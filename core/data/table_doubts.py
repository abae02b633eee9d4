"""Signs that a table says more than was read from it, or something else."""

import re
from collections.abc import Collection, Iterator, Mapping

from modekit.core.data.classes import ClassMap
from modekit.core.data.columns import Columns, columns_option, flag, holds_flags
from modekit.core.data.dataset import Problem
from modekit.core.data.names import GROUP_WORDS, name_key, split_in, split_named, words
from modekit.core.data.records import Records
from modekit.core.errors import listing

_USUAL_NAMES = {
    "domain": re.compile(
        r"(site|hospital|clinic|cent(er|re)|camera|scanner|device|location|source|env(ironment)?)"
        r"(id|name)?"
    ),
    "split": re.compile(r"subset|partition|usage|splitname|datasplit"),
    "group": re.compile(
        rf"({'|'.join(GROUP_WORDS)}|group|series)(instance)?(u?id|name|no|number)?"
    ),
}
_IF_IGNORED = {
    "domain": "the domains are not told apart",
    "split": "a test split is trained on",
    "group": "a group's images lie on both sides of the validation split",
}
_MANY_BLANKS = 0.2


def unused_columns(table: Records, columns: Columns, given: Mapping[str, str]) -> Iterator[Problem]:
    """Columns that may give a domain, a split or a group, where nothing else does."""
    taken, found = {*columns.roles.values(), *columns.one_hot}, dict[str, list[int]]()
    for column in range(len(table.columns)):
        role = None if column in taken else _likely_role(table, column)
        if role and role not in columns.roles and role not in given:
            found.setdefault(role, []).append(column)
    if found:
        widest = (min(own, key=lambda i: len(table.values(i))) for own in found.values())
        names = {role: table.columns[column] for role, column in zip(found, widest, strict=True)}
        doubts = (
            f"the column '{names[role]}' is not used, so {_IF_IGNORED[role]}" for role in names
        )
        message = (
            f"{'; '.join(doubts)}. To use it, add {columns_option({**given, **names})} ; to go "
            f"without, add {columns_option({**given, **dict.fromkeys(names, '')})}"
        )
        yield Problem("unused-column", str(table.path), message, stops=True)


def _likely_role(table: Records, column: int) -> str | None:
    values = table.values(column) - {""}
    if split_in(table.columns[column]) and holds_flags(table, column):  # is_valid
        return "split" if len(set(map(flag, table.values(column)))) > 1 else None
    if not 1 < len(values) < len(table.rows):
        return None
    if 2 * sum(map(bool, map(split_named, values))) >= len(values):
        return "split"
    name = "".join(words(table.columns[column]))
    return next((role for role, usual in _USUAL_NAMES.items() if usual.fullmatch(name)), None)


def blank_labels(
    table: Records, lines: list[int], labels: Collection[str], classes: ClassMap, are_tasks: bool
) -> Iterator[Problem]:
    """The rows on these `lines` have no label. Often that is how a table says "negative".

    Among a labelling tool's tasks, it says "not done yet".
    """
    if not lines:
        return
    message = f"{len(lines)} rows have no label ({table.unit} {listing(lines, 5)}); left out"
    keys = set(map(name_key, labels))
    many = len(lines) >= max(2, _MANY_BLANKS * len(table.rows)) and not are_tasks
    marks = len(keys) < 2 or all(flag(key) is not None for key in keys - {"-1"})
    if stops := (many or marks) and classes.get("") is None:
        negative = min((label for label in labels if flag(label) is False), default="negative")
        message += (
            f". If a blank is a class, add {classes.option({'': negative})} ; "
            f"to leave them out, add {classes.option({'': ''})}"
        )
    yield Problem("unlabelled", str(table.path), message, stops)
