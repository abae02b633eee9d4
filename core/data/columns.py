"""Which of a table's columns give the path, the label, the domain, the split and the group."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache

from modekit.core.console import command_line
from modekit.core.data.dataset import NoLabelsError
from modekit.core.data.names import name_key, split_named
from modekit.core.data.records import Records
from modekit.core.errors import InputError, listing, unknown
from modekit.core.images import is_image_name

ROLES = ("path", "label", "domain", "split", "group")
_FLAGS = {"true": True, "yes": True, "false": False, "no": False, "": False}

_PATH = re.compile(r"(im(age|g))?(file)?(path|name|id)?s?|fname|relpath|idcode|url")
_LABEL = re.compile(r"(label|class|classlabel)(name|id|s|es)?|category|target|choice")


class UnrelatedTableError(InputError):
    """No column of a table names the images."""


class UnclearColumnsError(InputError):
    """A table names the images, but which column gives their labels is not known."""


@dataclass(frozen=True)
class Columns:
    """The number of each role's column. `one_hot` has one for each class, in `label`'s place."""

    roles: dict[str, int]
    one_hot: list[int]


@lru_cache(maxsize=256)
def flag(cell: str) -> bool | None:
    """What a cell of a column of ones and zeros says, however it is spelt. None if neither."""
    try:
        return {0.0: False, 1.0: True}.get(float(cell))
    except ValueError:
        return _FLAGS.get(cell.lower())


def holds_flags(table: Records, column: int) -> bool:
    return None not in map(flag, table.values(column))


def parse_columns(given: str | Mapping[str, str] | None) -> dict[str, str]:
    """`path=scan,label=finding` as a mapping."""
    if isinstance(given, str):
        pairs = [part.partition("=") for part in re.split(r",(?=\s*\w+\s*=)", given)]
        if not all(equals for _, equals, _ in pairs):
            raise InputError(f"--columns {given}: give pairs, as in path=scan,label=finding.")
        given = {name_key(role): name.strip() for role, _, name in pairs}
    for role in given or ():
        if role not in ROLES:
            raise unknown("role in --columns", role, ROLES)
    return dict(given or {})


def columns_option(roles: Mapping[str, str]) -> str:
    """The flag, to be pasted."""
    return command_line(["--columns", ",".join(f"{role}={name}" for role, name in roles.items())])


def is_standard(header: list[str]) -> bool:
    """Whether a table is written for modekit. Then it means no more than it says."""
    return {"path", "label"} <= set(map(name_key, header))


def likeness(cells: list[str], given: Mapping[str, str]) -> int:
    """How many of a line's cells are names for the path and the label. Exact ones count more."""
    keys = {_key(cell) for cell in cells} - {""}
    named = keys & {
        _key(name) for name in ({"path": "path", "label": "label"} | dict(given)).values()
    }
    usual = sum(any(map(pattern.fullmatch, keys)) for pattern in (_PATH, _LABEL))
    return (2 * len(named) + usual) * (len(cells) > 1)


def choose_columns(
    table: Records,
    given: Mapping[str, str],
    names_images: Callable[[int], bool],
    require_labels: bool,
) -> Columns:
    """A column is known by `given`, by its role's own name, by a usual name, or by its cells."""
    if any(map(is_image_name, table.columns)):
        raise UnclearColumnsError(f"{table.path} has no header. Add a first line: path,label.")
    roles, one_hot = {}, []
    for role, name in given.items():
        if role == "label" and "+" in name and not _numbers(table, name):
            one_hot = [_required(table, part) for part in name.split("+")]
        elif name:
            roles[role] = _required(table, name)
    for role in ROLES:
        if (
            role not in given
            and (found := _numbers(table, role))
            and found[0] not in roles.values()
        ):
            roles[role] = _required(table, role)

    def free() -> list[int]:
        taken = {*roles.values(), *one_hot}
        return [i for i, name in enumerate(table.columns) if i not in taken and not _is_index(name)]

    if "path" not in roles:
        roles["path"] = _path_column(table, given, [i for i in free() if names_images(i)])
    if "split" not in roles and "split" not in given and not is_standard(table.columns):
        for column in free():
            if _holds_splits(table, column):
                roles.setdefault("split", column)
    if "label" not in roles and not one_hot:
        usual = [i for i in free() if _LABEL.fullmatch(_key(table.columns[i]))]
        if len(free()) > 1 and _is_one_hot(table, free()):
            one_hot = free()
        elif len(usual) == 1:
            roles["label"] = usual[0]
        elif require_labels and not free():
            raise NoLabelsError(f"{table.path} has no column of labels.")
        elif require_labels:
            raise UnclearColumnsError(_question(table, given, roles["path"]))
    return Columns(roles, one_hot)


def _key(name: str) -> str:
    return re.sub(r"[\s_.-]", "", name_key(name))


def _is_index(name: str) -> bool:
    """pandas saves its row numbers in a column without a name."""
    return not name or name.startswith(("Unnamed: ", "__index_level_"))


def _numbers(table: Records, name: str) -> list[int]:
    return [i for i, column in enumerate(table.columns) if name_key(column) == name_key(name)]


def _required(table: Records, name: str) -> int:
    found = _numbers(table, name)
    if len(found) > 1:
        raise InputError(f"{table.path} has the column {name} twice. Keep one.")
    if not found:
        raise InputError(f"{table.path} has no column '{name}'. It has: {listing(table.columns)}.")
    return found[0]


def _path_column(table: Records, given: Mapping[str, str], naming: list[int]) -> int:
    # Row numbers can pass for the names of numbered images, so whole names go first.
    whole = [i for i in naming if any(is_image_name(cells[i]) for _, cells in table.rows)]
    usual = [i for i in whole or naming if _PATH.fullmatch(_key(table.columns[i]))]
    if len(whole) == 1 or len(usual) == 1:
        return (usual or whole)[0]
    if not naming:
        raise UnrelatedTableError(
            f"No column of {table.path} names the images. It has: {listing(table.columns)}. "
            "Paths start at the table's folder; --columns path=NAME,label=NAME names the columns."
        )
    raise UnclearColumnsError(_question(table, given))


def _holds_splits(table: Records, column: int) -> bool:
    splits = set()
    for _, cells in table.rows:
        if cells[column] and not split_named(cells[column]):
            return False
        splits.add(cells[column])
    return len(splits - {""}) > 1 and not _LABEL.fullmatch(_key(table.columns[column]))


def _is_one_hot(table: Records, columns: list[int]) -> bool:
    if not all(holds_flags(table, column) for column in columns):
        return False
    single = sum(sum(bool(flag(cells[i])) for i in columns) == 1 for _, cells in table.rows)
    return single >= 0.8 * len(table.rows)


def _question(table: Records, given: Mapping[str, str], path: int | None = None) -> str:
    flags = [name for i, name in enumerate(table.columns) if holds_flags(table, i)]
    one_hot = f" For a column of ones and zeros a class: label={'+'.join(flags[:2])}+..."
    roles = {"path": "NAME" if path is None else table.columns[path], "label": "NAME", **given}
    return (
        f"Which column of {table.path} gives the {'images' if path is None else 'labels'}? It has: "
        f"{listing(table.columns)}. Name them with {columns_option(roles)} and add domain=, "
        f"split= or group= if it has those.{one_hot * (len(flags) > 1)}"
    )
