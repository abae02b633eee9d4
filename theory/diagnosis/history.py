"""`diagnose --history`: a line of JSON for each check of a site. Lines are only ever added."""

import json
import os
from collections import Counter
from datetime import datetime
from pathlib import Path

from filelock import FileLock
from pydantic import ValidationError

from modekit.core.card import Card
from modekit.core.console import log
from modekit.core.errors import InputError, explain
from modekit.core.files import StrPath, check_output, naming
from modekit.theory.diagnosis.results import HISTORY_FORMAT, Assessment, PastCheck

_USUAL_IMAGES = 1000
_START = b'{"format":'


def read_history(file: StrPath, card: Card) -> list[PastCheck]:
    """The checks so far. A line that was cut short is passed over, and stays in the file."""
    if (path := Path(file)).suffix.lower() != ".jsonl":
        raise InputError(f"--history {path}: the name must end in .jsonl.")
    check_output(path)
    try:
        lines = path.read_bytes().splitlines() if path.exists() else []
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    checks, remedy = list[PastCheck](), "It was left as it is. Give another --history."
    for number, line in ((n, line.strip()) for n, line in enumerate(lines, 1) if line.strip()):
        try:
            check = PastCheck.model_validate(json.loads(line))
        except ValidationError as error:
            raise InputError(
                f"{path}, line {number}: this is no check by 'modekit diagnose' "
                f"({explain(error)}). {remedy}"
            ) from None
        except ValueError:
            if not _START.startswith(line[: len(_START)]):
                raise InputError(
                    f"{path}, line {number}: this is no JSON in UTF-8. {remedy}"
                ) from None
            log.warning("%s, line %d is incomplete, so it is skipped", path, number)
            continue
        if check.format > HISTORY_FORMAT:
            raise InputError(f"{path} has format {check.format}. Install a newer modekit.")
        if check.model != card.identity:
            raise InputError(
                f"{path}, line {number}: this check is of another model, whose figures do not "
                f"compare with this one's. {remedy}"
            )
        checks.append(check)
    return checks


def usual_counts(checks: list[PastCheck]) -> Counter[str]:
    """The predictions of the earliest checks without an alarm, so that a slow drift shows too."""
    counts: Counter[str] = Counter()
    for check in checks:
        if not check.changed_rates and counts.total() < _USUAL_IMAGES:
            counts.update(check.predicted)
    return counts


def append_check(file: StrPath, card: Card, found: Assessment, watched: bool) -> PastCheck:
    """`watched` is whether the rates were held against a baseline or against earlier checks."""
    check = PastCheck(
        time=datetime.now().astimezone().replace(microsecond=0),
        model=card.identity,
        target=found.target,
        verdict=found.verdict,
        estimated_accuracy=found.estimated_accuracy,
        accuracy_range=found.accuracy_range,
        look_shift=found.look_shift,
        predicted=found.predicted,
        unknown=found.unknown,
        changed_rates=list(found.rate_changes) if watched else [],
    )
    path, line = Path(file), json.dumps(check.model_dump(mode="json")).encode() + b"\n"
    with naming(path), FileLock(path.with_name(f".{path.name}.lock")), path.open("ab+") as stream:
        if stream.seek(0, os.SEEK_END):
            stream.seek(-1, os.SEEK_END)
            line = line if stream.read(1) == b"\n" else b"\n" + line
        stream.write(line)
    return check
