"""What a search has found so far, kept in a hidden folder of its run so that it resumes."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from math import inf
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from modekit.core.card import Packed
from modekit.core.files import read_json, write_text
from modekit.core.run import RUNS, Run
from modekit.core.scores import Floats
from modekit.train.auto.candidates import Candidate, Judges
from modekit.train.config.layers import merge
from modekit.train.config.settings import Flat
from modekit.train.data.dataset import Dataset
from modekit.train.data.sources import Sources
from modekit.train.fit.average import Parts
from modekit.train.fit.result import TrainResult
from modekit.train.fit.target import Scored
from modekit.train.fit.trial import Trial
from modekit.train.probe.folds import judging_rows, leave_sources_out
from modekit.train.runs.folder import SEARCH
from modekit.train.runs.migrate import without_teacher

CANDIDATES = "candidates.json"
ALL_SOURCES = "all"


class State(BaseModel):
    """`given` are the user's settings, `added` their candidates, and `recipes` those that began.

    `digests` stand for the sources, of whose images `sample` each judge. `unencoded` counts for
    each head the images that its final fit must still encode. `logits` are a candidate's in each
    fold, and `fold_steps` the length of a network's trial there.
    """

    data: str | None
    given: Flat
    added: dict[str, Flat] = {}
    budget: float | None
    seconds: float = 0
    digests: dict[str, str] = {}
    sample: int | None = None
    candidates: list[Candidate] = []
    recipes: dict[str, Flat] = {}
    unencoded: dict[str, int] = {}
    logits: dict[str, list[Packed]] = {}
    fold_steps: dict[str, int] = {}


@dataclass
class Search:
    out: Path
    state: State
    dataset: Dataset
    scored: Scored
    _since: float = field(default_factory=time.monotonic)

    def seconds_left(self) -> float:
        budget = inf if self.state.budget is None else 60 * self.state.budget
        return budget - self.state.seconds - (time.monotonic() - self._since)

    def save(self) -> None:
        before, self._since = self._since, time.monotonic()
        self.state.seconds += self._since - before
        write_text(self.out / SEARCH, self.state.model_dump_json())

    def judges(self, sources: Sources, sample: int) -> Judges:
        dataset = sources.dataset
        rows = judging_rows(sources, np.arange(len(dataset)), sample)
        folds = leave_sources_out(sources, rows)
        names = [", ".join(dataset.domain_names[n] for n in fold.held_out) for fold in folds]
        return Judges(rows, folds, names, [dataset.labels[rows[fold.judged]] for fold in folds])

    def keep_logits(self, name: str, logits: Sequence[Floats]) -> None:
        self.state.logits[name] = [Packed.of(each, "<f4") for each in logits]

    def logits(self, name: str) -> list[Floats]:
        return [each.array() for each in self.state.logits[name]]

    def trial(
        self,
        name: str,
        fold: str = ALL_SOURCES,
        sources: list[str] | None = None,
        parts: Parts | None = None,
    ) -> TrainResult:
        """The candidate `name` on all sources, or on a fold's `sources` and without the target."""
        out, given = trials_of(self.out, name) / fold, self.state.given
        movable: Flat = {key: given[key] for key in ("device", "data.cache") if key in given}
        own: Flat = {"sources": sources, "target": None} if sources else {}
        if sources and name in self.state.fold_steps:
            own["steps"] = self.state.fold_steps[name]
        self.save()
        settings = merge(self.state.recipes[name], movable, own)
        scored = "kept" if sources else self.scored
        trial = Trial(self.dataset, settings, out, None, scored, parts, temporary=bool(sources))
        return trial.run(resuming=Run(out).started)


def trials_of(out: Path, candidate: str) -> Path:
    return out / SEARCH.parent / sha256(ascii(candidate).encode()).hexdigest()[:12]


def read_state(out: Path) -> State:
    stored: dict[str, Any] = read_json(out / SEARCH, dict, remedy="Start a new run.")
    state = read_json(out / SEARCH, State, remedy="Start a new run.")
    if "network" in stored:  # format 2 had one network, and trained the winner in `out` itself
        state.candidates += [Candidate(**stored["network"])] if stored["network"] else []
        state.recipes = {name: without_teacher(each) for name, each in state.recipes.items()}
        for name in state.recipes:
            old = [*out.glob(f"{SEARCH.parent}/fold*"), *out.glob(f"{SEARCH.parent}/all")]
            moves = {path: path.name for path in old if " on " in name}
            if name == list(state.recipes)[-1]:
                moves |= {path: f"{ALL_SOURCES}/{path.name}" for path in out.glob("[!.]*")}
            for path, place in moves.items():
                (trials_of(out, name) / place).parent.mkdir(parents=True, exist_ok=True)
                path.replace(trials_of(out, name) / place)
    return state


def is_searching(out: Path) -> bool:
    return (out / SEARCH).is_file()


def is_search(out: Path) -> bool:
    return is_searching(out) or (out / CANDIDATES).is_file()


def newest_search(data: str | None) -> Path | None:
    """The last under `runs/` on this data, an unfinished one before others."""
    for path in sorted(RUNS.glob("*/"), key=lambda path: (is_searching(path), path.name))[::-1]:
        file = path / (SEARCH if is_searching(path) else Run.MANIFEST)
        if data and is_search(path) and read_json(file, dict).get("data") == data:
            return path
    return None
