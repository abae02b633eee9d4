"""Claiming a folder for a run, and writing down what the run is."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

from filelock import FileLock, Timeout

from modekit.core.card import Card, TeacherRecord
from modekit.core.errors import InputError
from modekit.core.files import StrPath, remove_partials, require_empty
from modekit.core.run import RUNS, Manifest, Run, open_run
from modekit.train.config.plugins import fingerprint, short_name
from modekit.train.config.settings import Settings
from modekit.train.hardware import distributed
from modekit.train.methods.registry import METHODS, OTHER_MECHANISMS, find_method, own_families
from modekit.train.models.weights import reading_weights
from modekit.train.styles.mechanism import StyleMechanism

SEARCH = Path(".auto", "search.json")


def refuse_if_taken(out: StrPath | None) -> None:
    if out is None:
        return
    if Run(Path(out)).started or Path(out, SEARCH).is_file():
        raise InputError(
            f"{out} already holds a run, which is never overwritten. "
            "Give another --out, or add --resume to go on with it."
        )
    require_empty(Path(out))


@contextmanager
def claimed(out: StrPath | None, name: str, resuming: bool) -> Iterator[Run]:
    """A run's folder, which only the leading process writes while the block lasts.

    A new run is refused if another process has taken the folder since it was last looked at.
    """
    distributed.all_gather(None)  # all have looked at the folder as it was
    with ExitStack() as stack:
        run = None
        if distributed.is_main_process():
            try:
                run = Run(new_folder(name) if out is None else Path(out))
                run.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(run / ".lock", timeout=0))
            except Timeout as error:
                raise InputError(f"Another process is writing the run {out}.") from error
            except OSError as error:
                raise InputError(
                    f"Cannot write a run to {out or RUNS}: {error.strerror}."
                ) from error
            remove_partials(run.path, sole_writer=True)
            if not resuming:
                refuse_if_taken(run.path)
        yield cast(Run, distributed.all_gather(run)[0])


def new_folder(method: str) -> Path:
    RUNS.mkdir(exist_ok=True)
    while True:
        path = RUNS / f"{time.strftime('%Y%m%d-%H%M%S')}-{method.rpartition(':')[2].lower()}"
        with suppress(FileExistsError):
            path.mkdir()
            return path
        time.sleep(0.2)


def manifest_of(settings: Settings, data: StrPath, **more: Any) -> Manifest:
    """`inherited` is what a parent's card says of its teachers and sites."""
    if settings.init:
        card = open_run(settings.init).card()
        more["inherited"] = card.model_dump(
            mode="json", include={"teachers", "adapted", "pretrained"}
        )
    stored, code = settings.model_dump(mode="json"), code_of(settings)
    return Manifest(modekit=version("modekit"), data=str(data), settings=stored, code=code, **more)


def code_of(settings: Settings) -> dict[str, str | None]:
    """A digest of each file from outside the project that the run's training calls."""
    classes: dict[str, type] = {}
    if settings.method not in METHODS:
        classes[settings.method] = find_method(settings.method)
    if settings.mechanism:
        classes[settings.mechanism] = OTHER_MECHANISMS.find(settings.mechanism)
    classes |= own_families(settings)
    return {short_name(name): fingerprint(plugin) for name, plugin in classes.items()}


def teacher_record(path: StrPath, card: Card) -> TeacherRecord:
    return TeacherRecord(
        name=Path(path).resolve().name,
        digest=model_digest(path),
        identity=card.identity,
        method=card.method,
        backbone=card.backbone,
        sources=tuple(card.sources),
        adapted_to=card.adapted_to,
    )


def model_digest(model: StrPath) -> str:
    """Of an ONNX file, or of a run's weights."""
    if not Path(model).exists():
        raise InputError(f"{model} does not exist. Give a finished run, or an exported ONNX file.")
    path = Path(model) if Path(model).is_file() else open_run(model) / Run.WEIGHTS
    with reading_weights(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def mechanism_name(mechanism: StyleMechanism | None) -> str | None:
    return None if mechanism is None else type(mechanism).__name__
