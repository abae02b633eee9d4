"""From variants to the runs that a sweep makes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from modekit.core.data.dataset import DomainDataset
from modekit.core.errors import InputError
from modekit.train.config.layers import merge
from modekit.train.config.settings import DataSettings, Flat, Settings
from modekit.train.data.domains import choose_domains
from modekit.train.methods.registry import resolve
from modekit.train.runs.folder import code_of
from modekit.train.sweep.data_digest import data_digests
from modekit.train.sweep.folder import SweepFolder
from modekit.train.sweep.records import Job, SweepManifest
from modekit.train.sweep.variants import SPACE_VERSION, Protocol, Variant

_MOST_RUNS = 200_000


@dataclass(frozen=True)
class Task:
    """All that another process needs to make a job's run. Paths start from `directory`.

    `shared` are the settings of the job's variant, and `recipe` is what the plan stores of them.
    `digests` are those of the data, as read with `reading`.
    """

    job: Job
    shared: Settings
    drawn: Flat
    sources: list[str]
    code: dict[str, str | None]
    every_checkpoint: bool
    data: str
    folder: SweepFolder
    directory: Path
    recipe: Flat
    reading: DataSettings
    digests: dict[str, str]

    def settings(self) -> Settings:
        job = self.job
        own = {"seed": job.seed, "target": job.held_out or job.target, "sources": self.sources}
        return resolve(merge(self.shared.flat(), self.drawn, own))


def plan_tasks(
    data: str,
    dataset: DomainDataset,
    protocol: Protocol,
    variants: Sequence[Variant],
    folder: SweepFolder,
) -> tuple[SweepManifest, list[Task]]:
    """The tasks come seed by seed and draw by draw, so that a table can be read early."""
    tasks, recipes, directory = list[Task](), {}, Path.cwd()
    reading = variants[0].settings.data
    digests = data_digests(dataset.origins[0], reading)
    for variant in variants:
        settings, code = variant.settings, code_of(variant.settings)
        recipes[variant.name] = _recipe(variant, protocol, code)
        splits = _splits(dataset, variant, protocol)
        if len(tasks) + len(splits) * protocol.seeds * protocol.draws > _MOST_RUNS:
            raise InputError(f"A sweep holds up to {_MOST_RUNS:,} runs. Ask for fewer at a time.")
        seeds = range(settings.seed, settings.seed + protocol.seeds)
        for seed, draw, (target, held_out, sources) in product(
            seeds, range(protocol.draws), splits
        ):
            job = Job(variant=variant.name, target=target, seed=seed, draw=draw, held_out=held_out)
            drawn = variant.drawn(draw, seed, None if protocol.shared_draws else target)
            task = Task(
                job=job,
                shared=settings,
                drawn=drawn,
                sources=sources,
                code=code,
                every_checkpoint=protocol.leave_one_out,
                data=data,
                folder=folder,
                directory=directory,
                recipe=recipes[variant.name],
                reading=reading,
                digests=digests,
            )
            tasks.append(task)
    tasks.sort(key=lambda task: (task.job.seed, task.job.draw))
    counts = dict(zip(dataset.domain_names, np.bincount(dataset.domains).tolist(), strict=True))
    jobs = [task.job for task in tasks]
    return SweepManifest(domains=counts, data=digests, variants=recipes, jobs=jobs), tasks


def _recipe(variant: Variant, protocol: Protocol, code: dict[str, str | None]) -> Flat:
    flat = {key: value for key, value in variant.settings.flat().items() if key != "seed"}
    digests = {f"the file of {name}": digest for name, digest in code.items()}
    if variant.space_version:
        flat[SPACE_VERSION] = variant.space_version
    return flat | digests | {"shared_draws": protocol.shared_draws}


def _splits(
    dataset: DomainDataset, variant: Variant, protocol: Protocol
) -> list[tuple[str, str | None, list[str]]]:
    """Each target, with the source that is held out in its place, if any, and the sources left."""
    pool = sorted(set(map(dataset.find_domain, variant.settings.sources or dataset.domain_names)))
    splits: list[tuple[str, str | None, list[str]]] = []
    for target in dict.fromkeys(map(dataset.find_domain, protocol.targets or pool)):
        sources = [name for name in pool if name != target]
        if len(sources) < 1 + protocol.leave_one_out:
            needs = "--leave-one-out needs three" if protocol.leave_one_out else "A sweep needs two"
            raise InputError(f"{needs} domains or more, and {target} leaves {len(sources)}.")
        split = {"target": target, "sources": tuple(sources)}
        choose_domains(dataset, variant.settings.model_copy(update=split))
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
    names = sorted(task.job.name for task in tasks)
    mine = set(names[int(index) % int(count) :: int(count)])
    return [task for task in tasks if task.job.name in mine]
