"""Groups outside a table: the option `group_by`, paths that need it, and DICOM's patients."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from modekit.core import dicom
from modekit.core.console import command_line
from modekit.core.data.dataset import Entry, Problem
from modekit.core.data.names import GROUP_WORDS, is_container
from modekit.core.errors import InputError

NO_GROUPS = "none"
_LEAST_SHARE = 0.1  # of the images, that share a name with another


def grouped(entries: list[Entry], pattern: str) -> list[Entry]:
    if pattern == NO_GROUPS:
        return entries
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise InputError(f"--group-by: '{pattern}' is no regular expression: {error}.") from error
    found = [
        entry._replace(group=group) if (group := _group(expression, entry.file)) else entry
        for entry in entries
    ]
    if all(new is old for new, old in zip(found, entries, strict=True)):
        raise InputError(
            f"--group-by: the regular expression '{pattern}' matches no path, "
            f"such as {entries[0].file}."
        )
    return found


def with_patients(root: Path, entries: list[Entry]) -> list[Entry]:
    """An ID that all files share was put in by an anonymiser, and is no group."""

    def patient(file: str) -> str:
        name = file.rpartition("/")[2].lower()
        named = name.endswith(dicom.SUFFIXES) or dicom.has_bare_name(name)
        return dicom.patient_of(str(root / file)) if named else ""

    patients = ["" if entry.group else patient(entry.file) for entry in entries]
    if len(set(patients) - {""}) < 2:
        return entries
    return [e._replace(group=own) if own else e for e, own in zip(entries, patients, strict=True)]


def unused_groups(place: str, entries: Sequence[Entry]) -> Iterator[Problem]:
    """Patients or clips that the paths name, where nothing else gives groups."""
    if any(entry.group for entry in entries):
        return
    for pattern in _patterns("\n".join(entry.file for entry in entries)):
        expression, members = re.compile(pattern), dict[str, list[Entry]]()
        for entry in entries:
            group = _group(expression, entry.file)
            if group and not _is_name(group, entry):
                members.setdefault(group, []).append(entry)
        shared = {group: own for group, own in members.items() if len(own) > 1}
        if len(members) > 1 and sum(map(len, shared.values())) >= _LEAST_SHARE * len(entries):
            message = (
                f"the paths name {len(members)} groups, such as '{min(shared)}'. A group's images "
                "may be near copies, and would lie on both sides of the split. To keep each on one "
                f"side, add {command_line(['--group-by', pattern])} ; if they are no groups, add "
                f"--group-by {NO_GROUPS}"
            )
            yield Problem("unused-group", place, message, stops=True)
            return


def _group(expression: re.Pattern[str], file: str) -> str:
    match = expression.search(file)
    return "/".join(match.groups("")) or match[0] if match else ""


def _is_name(group: str, entry: Entry) -> bool:
    """Whether this only names the class, the domain, a split, or the one file."""
    whole = entry.file.rpartition(".")[0].endswith(f"/{group}")
    return whole or group in entry.label or group in entry.domain or is_container(group)


def _patterns(paths: str) -> Iterator[str]:
    """Those that are worth a try, the widest groups first."""
    lower = paths.lower()
    for word in (word for word in GROUP_WORDS if word in lower):
        found = re.finditer(rf"(?<![a-z])({word}[-_ ]?(?:id[-_ ]?)?)[a-z]?\d", lower)
        if stems := {match[1]: match[0][-2] != match[1][-1] for match in found}:
            stem = f"{word}[-_ ]?(?:id[-_ ]?)?" if len(stems) > 1 else min(stems)
            stem += "[a-z]?" * any(stems.values())
            exact = len(re.findall(rf"{stem}\d", paths)) == len(re.findall(rf"{stem}\d", lower))
            yield "(?i)" * (not exact) + stem + r"\d+"
    for word in ("frame", "slice", "burst", "tile", "patch"):
        if word in lower:
            yield rf"(?i)([^/]+?)[-_ ./]+{word}[-_ ]?\d"
