"""Signs that a table says more than was read from it, or something else."""

import re
from collections.abc import Collection, Iterator, Mapping

from modekit.core.data.columns import Columns
from modekit.core.data.dataset import Problem
from modekit.core.data.names import name_key, split_named, words
from modekit.core.data.records import Records
from modekit.core.errors import listing

_USUAL_NAMES = {
    "domain": re.compile(
        r"(site|hospital|clinic|cent(er|re)|camera|scanner|device|location|source|env(ironment)?)"
        r"(id|name)?"
    ),
    "split": re.compile(r"subset|partition|usage|is(train|val|test)\w*"),
    "group": re.compile(r"(patient|subject|person|lesion|study|slide|video|seq(uence)?)(id|name)?"),
}
_IF_IGNORED = {
    "domain": "the domains are not told apart",
    "split": "a test split is trained on",
    "group": "a group's images lie on both sides of the validation split",
}
_NO_VALUE = frozenset({"nan", "null", "n/a", "na", "<na>", "?", "-", "unlabeled", "unlabelled"})
_BETWEEN_LABELS = re.compile(r"[\s|;,]+")


def unused_columns(table: Records, columns: Columns, given: Mapping[str, str]) -> Iterator[Problem]:
    """Columns that may give a domain, a split or a group, where nothing else does."""
    taken = {*columns.roles.values(), *columns.one_hot}
    for column, name in enumerate(table.columns):
        role = None if column in taken else _likely_role(table, column)
        if role and role not in columns.roles and role not in given:
            message = (
                f"the column '{name}' is not used. If it gives the {role}, add --columns "
                f"{role}={name}, or else {_IF_IGNORED[role]}. If not, add --columns {role}="
            )
            yield Problem("unused-column", str(table.path), message)


def _likely_role(table: Records, column: int) -> str | None:
    values = table.values(column) - {""}
    if not 1 < len(values) < len(table.rows):
        return None
    if 2 * sum(map(bool, map(split_named, values))) >= len(values):
        return "split"
    name = "".join(words(table.columns[column]))
    return next((role for role, usual in _USUAL_NAMES.items() if usual.fullmatch(name)), None)


def doubts_of_labels(table: Records, labels: Collection[str]) -> Iterator[Problem]:
    keys = set(map(name_key, labels))
    no_value = _NO_VALUE | ({"-1"} if "0" in keys and "-2" not in keys else set())
    if found := sorted(label for label in labels if name_key(label) in no_value):
        message = f"{listing(found)} is taken for a class. If it means no label, empty its cells"
        yield Problem("doubtful-label", str(table.path), message)
    parts = {label: _BETWEEN_LABELS.split(name_key(label)) for label in labels}
    if found := sorted(label for label, own in parts.items() if len(own) > 1 and keys >= set(own)):
        message = (
            f"{listing(map(repr, found), 3)} may be several labels, but an image has one class, "
            "so each combination is taken for a class of its own"
        )
        yield Problem("doubtful-label", str(table.path), message)
