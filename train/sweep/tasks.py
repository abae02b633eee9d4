"""From variants to the runs that a sweep makes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from modekit.core.errors import InputError
from modekit.train.config.layers import merge
from modekit.train.config.settings import DataSettings, Flat
from modekit.train.data.cache import cache_folder
from modekit.train.data.dataset import Dataset
from modekit.train.data.digests import data_digests
from modekit.train.runs.folder import code_of
from modekit.train.sweep.folder import SweepFolder
from modekit.train.sweep.records import Job, SweepManifest
from modekit.train.sweep.variants import AUTO, Protocol, Variant

_MOST_RUNS = 200_000


@dataclass(frozen=True)
class Plan:
    """What the tasks on one data set share. Paths start from `directory`.

    `digests` are those of the data, as read with `reading`.
    """

    data: str
    folder: SweepFolder
    directory: Path
    reading: DataSettings
    digests: dict[str, str]
    defaults: Flat
    every_checkpoint: bool


@dataclass(frozen=True)
class Task:
    """All that another process needs to make a job's trial.

    `shared` are the settings of the job's variant, and `recipe` is what the plan stores of them.
    """

    job: Job
    shared: Flat
    recipe: Flat
    drawn: Flat
    sources: list[str]
    code: dict[str, str | None]
    plan: Plan

    @property
    def folder(self) -> SweepFolder:
        return self.plan.folder

    def given(self) -> Flat:
        job = self.job
        own = {"seed": job.seed, "target": job.held_out or job.target, "sources": self.sources}
        return merge(self.shared, self.drawn, own)


def digests_of(dataset: Dataset, reading: DataSettings) -> dict[str, str]:
    as_stored = reading.model_copy(update={"group_by": None})  # a variant may have its own
    return data_digests(Dataset.of(dataset, as_stored).index, cache_folder(reading.cache))


def plan_tasks(
    dataset: Dataset,
    protocol: Protocol,
    variants: Sequence[Variant],
    folder: SweepFolder,
    defaults: Flat,
) -> tuple[SweepManifest, list[Task]]:
    tasks, recipes, reading, index = list[Task](), {}, variants[0].settings.data, dataset.index
    digests, every = (
        digests_of(dataset, reading),
        protocol.leave_one_out or protocol.every_checkpoint,
    )
    plan = Plan(str(dataset.place), folder, Path.cwd(), reading, digests, defaults, every)
    for variant in variants:
        code, first = code_of(variant.settings), variant.settings.seed
        recipe = {key: value for key, value in variant.stored.items() if key != "seed"}
        recipe |= {f"the file of {name}": digest for name, digest in code.items()}
        recipes[variant.name] = recipe = recipe | {"shared_draws": protocol.shared_draws}
        splits, draws = (
            _splits(dataset, variant, protocol),
            1 if variant.given["method"] == AUTO else protocol.draws,
        )
        if len(tasks) + len(splits) * protocol.seeds * draws > _MOST_RUNS:
            raise InputError(f"A sweep holds up to {_MOST_RUNS:,} runs. Ask for fewer at a time.")
        planned = product(range(first, first + protocol.seeds), range(draws), splits)
        for seed, draw, (target, held_out, sources) in planned:
            job = Job(variant=variant.name, target=target, seed=seed, draw=draw, held_out=held_out)
            drawn = variant.drawn(draw, seed, None if protocol.shared_draws else target)
            tasks.append(Task(job, variant.given, recipe, drawn, sources, code, plan))
    counts = dict(zip(index.domain_names, np.bincount(index.domains).tolist(), strict=True))
    jobs = [task.job for task in tasks]
    return SweepManifest(
        domains=counts, data=digests, defaults=defaults, variants=recipes, jobs=jobs
    ), tasks


def _splits(
    data: Dataset, variant: Variant, protocol: Protocol
) -> list[tuple[str, str | None, list[str]]]:
    """Each target, with the source that is held out in its place, if any, and the sources left."""
    dataset = data.index
    pool = sorted(set(map(dataset.find_domain, variant.settings.sources or dataset.domain_names)))
    splits: list[tuple[str, str | None, list[str]]] = []
    for target in dict.fromkeys(map(dataset.find_domain, protocol.targets or pool)):
        sources = [name for name in pool if name != target]
        if len(sources) < 1 + protocol.leave_one_out:
            needs = "--leave-one-out needs three" if protocol.leave_one_out else "A sweep needs two"
            raise InputError(f"{needs} domains or more, and {target} leaves {len(sources)}.")
        split = {"target": target, "sources": tuple(sources)}
        data.domains(variant.settings.model_copy(update=split))
        splits.append((target, None, sources))
        for held_out in sources if protocol.leave_one_out else ():
            splits.append((target, held_out, [name for name in sources if name != held_out]))
    return splits


def shard_of(tasks: Sequence[Task], shard: str) -> list[Task]:
    """Shards are numbered modulo N, so an array may count from 0 or from 1."""
    index, _, count = (part.strip() for part in shard.partition("/"))
    if not (index.isdecimal() and count.isdecimal() and 0 <= int(index) <= int(count) > 0):
        raise InputError(f"--shard {shard}: give I/N, with I from 0 to N - 1 or from 1 to N.")
    # Dealt out variant by variant, so that no shard gets all the runs of a slow one.
    names = sorted((task.job.name, task.folder.path) for task in tasks)
    mine = set(names[int(index) % int(count) :: int(count)])
    return [task for task in tasks if (task.job.name, task.folder.path) in mine]
