"""What a search has found so far, kept in a hidden folder of its run so that it resumes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import inf
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from modekit.core.errors import InputError, explain
from modekit.core.files import StrPath, read_text, write_text
from modekit.core.run import RUNS, Run
from modekit.train.auto.candidates import Candidate
from modekit.train.config.settings import Flat

FOLDER = ".auto"
CANDIDATES = "candidates.json"
_STATE = "search.json"


class State(BaseModel):
    """`given` are the user's settings, and `recipes` what each candidate adds to them.

    `images` stands for the sources' images and labels, of which `sample` a source judge.
    `unencoded` counts for each head the images that its final fit must still encode.
    """

    data: str
    given: Flat
    budget: float | None
    seconds: float = 0
    images: str | None = None
    sample: int | None = None
    candidates: list[Candidate] = []
    network: Candidate | None = None
    recipes: dict[str, Flat] = {}
    unencoded: dict[str, int] = {}


@dataclass
class Search:
    out: Path
    state: State
    _since: float = field(default_factory=time.monotonic)

    @property
    def folder(self) -> Path:
        return self.out / FOLDER

    def seconds_left(self) -> float:
        budget = inf if self.state.budget is None else 60 * self.state.budget
        return budget - self.state.seconds - (time.monotonic() - self._since)

    def save(self) -> None:
        before, self._since = self._since, time.monotonic()
        self.state.seconds += self._since - before
        write_text(self.folder / _STATE, self.state.model_dump_json())

    @contextmanager
    def claimed(self) -> Iterator[None]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            held = FileLock(self.folder / "lock", timeout=0).acquire()
        except Timeout as error:
            raise InputError(f"Another process is writing the run {self.out}.") from error
        except OSError as error:
            raise InputError(f"Cannot write a run to {self.out}: {error.strerror}.") from error
        with held:
            self.save()
            try:
                yield
            finally:
                self.save()


def is_searching(out: Path) -> bool:
    return (out / FOLDER / _STATE).is_file()


def is_search(out: Path) -> bool:
    return is_searching(out) or (out / CANDIDATES).is_file()


def read_state(out: Path) -> State:
    path = out / FOLDER / _STATE
    try:
        return State.model_validate_json(read_text(path))
    except ValidationError as error:
        raise InputError(f"{path} is damaged: {explain(error)}. Start a new run.") from error


def newest_search(data: StrPath) -> Path | None:
    """The last under `runs/` on this data, an unfinished one before others."""
    for path in sorted(RUNS.glob("*/"), key=lambda path: (is_searching(path), path.name))[::-1]:
        if is_search(path):
            own = read_state(path).data if is_searching(path) else Run(path).manifest()["data"]
            if own == str(Path(data).resolve()):
                return path
    return None
