"""DomainBed's three rules for choosing among the runs of one method, target and seed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from modekit.train.fit.target import Checkpoint
from modekit.train.sweep.records import Record

Rule = Literal["validation", "leave-one-out", "oracle"]


@dataclass(frozen=True)
class Candidate:
    score: float
    record: Record
    checkpoint: Checkpoint


def _by_validation(record: Record, _: Sequence[Record]) -> Iterator[Candidate]:
    kept = next(each for each in record.checkpoints if each.step == record.kept_step)
    yield Candidate(kept.validation, record, kept)


def _by_oracle(record: Record, _: Sequence[Record]) -> Iterator[Candidate]:
    """One look at the target for each run, at its end."""
    yield Candidate(record.checkpoints[-1].oracle, record, record.checkpoints[-1])


def _by_leaving_one_out(record: Record, others: Sequence[Record]) -> Iterator[Candidate]:
    """The mean over the sources of the accuracy there, had the run not trained on it."""
    helpers = [o for o in others if o.job.draw == record.job.draw and o.job.held_out is not None]
    if len(helpers) < len(record.sources):
        return
    for checkpoint in record.checkpoints:
        done = checkpoint.step / record.steps
        yield Candidate(fmean(_at(helper, done).reported for helper in helpers), record, checkpoint)


def _at(record: Record, done: float) -> Checkpoint:
    """Runs on fewer sources have shorter epochs, so they are matched by how far they have come."""
    return min(record.checkpoints, key=lambda each: abs(each.step / record.steps - done))


_RULES: dict[Rule, Callable[[Record, Sequence[Record]], Iterator[Candidate]]] = {
    "validation": _by_validation,
    "leave-one-out": _by_leaving_one_out,
    "oracle": _by_oracle,
}


def select(rule: Rule, records: Sequence[Record]) -> Candidate | None:
    """A tie goes to the earlier draw, and then to the earlier checkpoint."""
    runs = sorted((r for r in records if r.job.held_out is None), key=lambda r: r.job.draw)
    candidates = (candidate for run in runs for candidate in _RULES[rule](run, records))
    return max(candidates, key=lambda candidate: candidate.score, default=None)
