"""From the records of sweeps to a table's figures."""

import posixpath
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import sqrt
from os import PathLike
from pathlib import Path
from statistics import fmean, median, pstdev, stdev
from typing import Any, Literal, get_args

from modekit.core.console import log
from modekit.core.errors import InputError, listing, unknown
from modekit.core.files import StrPath
from modekit.train.sweep.folder import SweepFolder, sweeps_in
from modekit.train.sweep.records import Job, Record, SweepManifest
from modekit.train.sweep.selection import Rule, select

Metric = Literal["accuracy", "balanced-accuracy"]
Errors = Literal["standard", "domainbed"]

_DEVIATIONS = {"standard": stdev, "domainbed": pstdev}


@dataclass(frozen=True)
class Figure:
    """The mean over the seeds, and its standard error."""

    mean: float | None
    error: float | None
    seeds: int
    complete: bool


@dataclass(frozen=True)
class Chosen:
    """`settings` are those that were drawn. Draw 0, the defaults, has none."""

    target: str
    seed: int
    draw: int
    step: int
    settings: dict[str, Any]
    accuracy: float


@dataclass(frozen=True)
class Row:
    """`difference` is from the baseline, seed by seed. `cost` is a step's time over the
    baseline's, and `minutes` a run's, both at draw 0 and without evaluation. With several data
    sets, `sets` has the mean of each, `mean` is the mean of those, and a target is `SET/DOMAIN`."""

    method: str
    targets: dict[str, Figure]
    mean: Figure
    difference: Figure | None
    cost: float | None
    minutes: float | None
    chosen: list[Chosen]
    sets: dict[str, Figure]


@dataclass(frozen=True)
class Table:
    """Accuracies are fractions, on the 80% of each target that the oracle never sees."""

    selection: Rule
    baseline: str | None
    targets: list[str]
    rows: list[Row]
    hardware: list[str]
    metric: Metric


@dataclass(frozen=True)
class _Cell:
    """One method, target and seed."""

    chosen: Chosen | None
    complete: bool


def table(
    folders: StrPath | Sequence[StrPath],
    *,
    select: Rule = "validation",
    baseline: str | None = None,
    metric: Metric = "accuracy",
    errors: Errors = "standard",
) -> Table:
    """Merge sweeps on the same data into a table of means and standard errors.

    Args:
        folders: The sweeps.
        select: What chooses each run's settings and checkpoint.
        baseline: The row that the others are set against. By default `erm`.
        metric: What is reported. It plays no part in the selection.
        errors: `domainbed` takes the population's deviation, as published tables do. It is smaller.

    Returns:
        A row for each variant. A figure says whether all its runs are there.

    Raises:
        InputError: A folder is no sweep, or the sweeps differ in their data or settings.
    """
    for name, given, kind in (
        ("selection", select, Rule),
        ("metric", metric, Metric),
        ("errors", errors, Errors),
    ):
        if given not in get_args(kind):
            raise unknown(name, given, get_args(kind))
    over_seeds = partial(_over_seeds, kind=errors)
    manifest, records, sets = _merge([folders] if isinstance(folders, str | PathLike) else folders)
    if baseline is not None and baseline not in manifest.variants:
        raise unknown("baseline", baseline, manifest.variants)
    baseline = baseline or ("erm" if "erm" in manifest.variants else None)
    if select == "leave-one-out" and all(job.held_out is None for job in manifest.jobs):
        raise InputError("These sweeps left no source out. Repeat them with --leave-one-out.")
    if (
        len(
            sizes := {
                "x".join(map(str, record.size))
                for record in records.values()
                if record.settings.get("method") != "auto"
            }
        )
        > 1
    ):
        log.warning("The runs have different sizes: %s", listing(sorted(sizes)))

    targets = [
        name for name in manifest.domains if any(job.target == name for job in manifest.jobs)
    ]
    cells = _cells(manifest, records, select, metric)
    groups = {
        name: used for name, own in sets.items() if (used := [t for t in own if t in targets])
    }
    by_set = {
        name: {s: _seed_means(cells[name], own) for s, own in groups.items()}
        for name in manifest.variants
    }
    means = {name: _mean_of(list(own.values())) for name, own in by_set.items()}
    timed = defaultdict(list)
    for job, record in records.items():
        if job.draw == 0 and job.held_out is None:
            timed[job.variant].append(record)

    rows = []
    for name in manifest.variants:
        own = cells[name]
        by_target = {
            t: _figure([c for (at, _), c in own.items() if at == t], errors) for t in targets
        }
        complete = all(figure.complete for figure in by_target.values())
        difference = None
        if baseline and name != baseline:
            gaps = [v - means[baseline][s] for s, v in means[name].items() if s in means[baseline]]
            both = complete and all(cell.complete for cell in cells[baseline].values())
            difference = over_seeds(gaps, both and len(gaps) == len(means[name]))
        row = Row(
            method=name,
            targets=by_target,
            mean=over_seeds(list(means[name].values()), complete),
            difference=difference,
            cost=_cost(timed[name], timed[baseline]) if baseline else None,
            minutes=median(record.seconds for record in timed[name]) / 60 if timed[name] else None,
            chosen=[cell.chosen for _, cell in sorted(own.items()) if cell.chosen],
            sets={
                key: over_seeds(
                    list(seeds.values()), all(by_target[t].complete for t in groups[key])
                )
                for key, seeds in by_set[name].items()
                if key
            },
        )
        rows.append(row)
    hardware = sorted({record.hardware for record in records.values()})
    return Table(select, baseline, targets, rows, hardware, metric)


def _merge(
    paths: Sequence[StrPath],
) -> tuple[SweepManifest, dict[Job, Record], dict[str, list[str]]]:
    """All as one sweep, and each data set's domains. A run that two folders have counts once."""
    plans, records = dict[str, SweepManifest](), dict[Job, Record]()

    def within(name: str, job: Job) -> Job:
        return job.model_copy(update={"target": posixpath.join(name, job.target)})

    for path in map(Path, paths):
        for name, folder in (sweeps_in(path) or {"": SweepFolder(path)}).items():
            plan = folder.manifest()
            plans[name] = plans[name].joined(plan, folder.path) if name in plans else plan
            records = {
                within(name, j): folder.record(j) for j in plan.jobs if folder.has(j)
            } | records
    if not plans or ("" in plans and len(plans) > 1):
        raise InputError("Name sweeps on one data set, or sweeps on several, but not both kinds.")
    merged, sets = SweepManifest(domains={}, variants={}, jobs=[]), {}
    for name, plan in plans.items():
        sets[name] = [posixpath.join(name, domain) for domain in plan.domains]
        jobs = [within(name, job) for job in plan.jobs]
        merged = merged.joined(SweepManifest(domains={}, variants=plan.variants, jobs=jobs), name)
    domains = {domain: 0 for own in sets.values() for domain in own}
    return merged.model_copy(update={"domains": domains}), records, sets


def _cells(
    manifest: SweepManifest, records: Mapping[Job, Record], rule: Rule, metric: Metric
) -> dict[str, dict[tuple[str, int], _Cell]]:
    groups = defaultdict(list)
    for job in manifest.jobs:
        if job.held_out is None or rule == "leave-one-out":
            groups[job.variant, job.target, job.seed].append(job)
    cells: dict[str, dict[tuple[str, int], _Cell]] = defaultdict(dict)
    for (variant, target, seed), jobs in groups.items():
        chosen = None
        if best := select(rule, [records[job] for job in jobs if job in records]):
            record, point = best.record, best.checkpoint
            if (score := point.reported if metric == "accuracy" else point.balanced) is None:
                raise InputError(
                    f"The run {record.job.name} is of format 1, which has no {metric}."
                )
            chosen = Chosen(target, seed, record.job.draw, point.step, record.drawn, score)
        complete = chosen is not None and all(job in records for job in jobs)
        cells[variant][target, seed] = _Cell(chosen, complete)
    return cells


def _seed_means(cells: Mapping[tuple[str, int], _Cell], targets: Sequence[str]) -> dict[int, float]:
    """The mean over the targets, for each seed that has them all."""
    by_seed = defaultdict(list)
    for (target, seed), cell in cells.items():
        if cell.chosen and target in targets:
            by_seed[seed].append(cell.chosen.accuracy)
    return {seed: fmean(each) for seed, each in by_seed.items() if len(each) == len(targets)}


def _mean_of(sets: Sequence[Mapping[int, float]]) -> dict[int, float]:
    seeds = [seed for seed in sets[0] if all(seed in each for each in sets)] if sets else []
    return {seed: fmean(each[seed] for each in sets) for seed in seeds}


def _figure(cells: Sequence[_Cell], kind: Errors) -> Figure:
    values = [cell.chosen.accuracy for cell in cells if cell.chosen]
    return _over_seeds(values, all(cell.complete for cell in cells), kind)


def _over_seeds(values: Sequence[float], complete: bool, kind: Errors) -> Figure:
    error = _DEVIATIONS[kind](values) / sqrt(len(values)) if len(values) > 1 else None
    return Figure(fmean(values) if values else None, error, len(values), complete and bool(values))


def _cost(records: Sequence[Record], baseline: Sequence[Record]) -> float | None:
    """Only runs on like hardware are compared."""
    ratios = []
    for hardware in {r.hardware for r in records} & {r.hardware for r in baseline}:
        ours, theirs = (
            median(r.seconds_per_step for r in group if r.hardware == hardware)
            for group in (records, baseline)
        )
        ratios.append(ours / theirs)
    return median(ratios) if ratios else None
