"""The sweep itself: plan it, and make the runs that it lacks."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from modekit.core.console import log
from modekit.core.data.dataset import DomainDataset
from modekit.core.data.names import is_text
from modekit.core.data.problems import index_problems, name_problems
from modekit.core.errors import InputError, listing
from modekit.core.files import StrPath
from modekit.core.run import Run
from modekit.train.config.layers import merge
from modekit.train.data.domains import index_for
from modekit.train.engine.interrupt import interruptible
from modekit.train.hardware import distributed
from modekit.train.hardware.seeds import forked_rng
from modekit.train.sweep import estimate
from modekit.train.sweep.cluster import require_ray, run_on_ray
from modekit.train.sweep.data_digest import relabelled_since
from modekit.train.sweep.folder import SweepFolder
from modekit.train.sweep.local import run_locally, threads_each
from modekit.train.sweep.records import other_data
from modekit.train.sweep.tasks import Task, plan_tasks, shard_of
from modekit.train.sweep.variants import Variant, read_variants

_PROBLEMS_SHOWN = 20


@dataclass(frozen=True)
class FailedRun:
    run: str
    message: str
    log: Path


@dataclass(frozen=True)
class SweepResult:
    """`runs` were asked for, and `finished` of them have a record.

    A dry run gives `estimated_seconds` for the rest, on this machine.
    """

    out: Path
    runs: int
    finished: int
    failures: list[FailedRun] = field(default_factory=list)
    estimated_seconds: float | None = None


def sweep(
    data: StrPath,
    *,
    out: StrPath,
    methods: str | Sequence[str] | None = None,
    targets: str | Sequence[str] | None = None,
    seeds: int | None = None,
    draws: int | None = None,
    shared_draws: bool | None = None,
    leave_one_out: bool | None = None,
    preset: str | None = None,
    config: StrPath | None = None,
    settings: Mapping[str, object] | None = None,
    dry_run: bool = False,
    workers: int = 1,
    shard: str | None = None,
    ray: str | None = None,
    cpus: int | None = None,
    gpus: float = 0,
) -> SweepResult:
    """Train each method for each target and seed. Called again, it makes only what is missing.

    Args:
        data: A folder of images, or a CSV table.
        out: A new folder, or a sweep to go on with.
        methods: Methods, or variants of `config`. By default all its variants.
        targets: By default each domain in turn.
        seeds: How many. By default 3.
        draws: The default settings, and `draws - 1` random ones.
        shared_draws: Give every target the same draws.
        leave_one_out: Add the runs that selection by a held-out source needs.
        preset: A recipe, such as `domainbed`.
        config: A TOML file of settings and variants.
        settings: Any setting or option of a method, by the keys of `--set`.
        dry_run: Only count the runs, and estimate their time.
        workers: The runs at a time on this machine.
        shard: `I/N`, one part of the runs, for a job array.
        ray: The address of a Ray cluster.
        cpus: The cores for each run.
        gpus: With `ray`, the GPUs for each run.

    Returns:
        How many runs are finished, and those that failed, which raise nothing.

    Raises:
        InputError: A variant cannot be built, or it or the data differs from the stored results.
        ModekitError: The sweep was interrupted.
    """
    _check_means(workers, ray, cpus, gpus)
    asked = {"methods": methods, "targets": targets, "seeds": seeds, "draws": draws}
    asked |= {"shared_draws": shared_draws, "leave_one_out": leave_one_out}
    given = {key: value for key, value in asked.items() if value is not None}
    folder = SweepFolder(Path(out))
    protocol, variants = read_variants(given, preset, config, merge(settings or {}), folder.begun())
    dataset = index_for(variants[0].settings, data)
    _check_names(dataset, data, out)
    manifest, tasks = plan_tasks(os.fspath(data), dataset, protocol, variants, folder)
    folder.extended(manifest)
    _check_without_digests(folder, dataset)
    _describe(dataset, variants)
    tasks = tasks if shard is None else shard_of(tasks, shard)
    left = [task for task in tasks if not folder.has(task.job)]
    groups = [(v, own) for v in variants if (own := [t for t in left if t.job.variant == v.name])]
    finished, classes = len(tasks) - len(left), len(dataset.classes)

    with forked_rng():
        if dry_run:
            seconds = _estimate(groups, classes, manifest.domains, threads_each(workers, cpus))
            return SweepResult(
                folder.path, len(tasks), finished, [], seconds / min(workers, len(left) or 1)
            )
        for variant, own in groups:
            estimate.build(variant, own, classes, torch.device("cpu"))
    folder.extend(manifest)
    log.info(
        "Runs: %d, of which %d are finished. Logs: %s", len(tasks), finished, folder.path / "logs"
    )
    failures = []

    def report(task: Task, failure: str | None) -> None:
        nonlocal finished
        if failure:
            failures.append(FailedRun(task.job.name, failure, folder.log(task.job)))
            log.warning("%s failed: %s", task.job.name, failure)
        else:
            finished += 1
            log.info("Finished %d of %d: %s", finished, len(tasks), task.job.name)

    with interruptible("repeat the command"):
        if ray is None:
            run_locally(left, report, workers, cpus)
        elif left:
            run_on_ray(left, report, ray, cpus or 1, gpus)
    return SweepResult(folder.path, len(tasks), finished, failures)


def _check_means(workers: int, ray: str | None, cpus: int | None, gpus: float) -> None:
    if distributed.launched():
        raise InputError("torchrun is for one model. A sweep takes --workers, --shard or --ray.")
    if workers < 1 or (cpus is not None and cpus < 1) or not 0 <= gpus <= 1:
        raise InputError("--workers and --cpus are 1 or more, and --gpus is from 0 to 1 a run.")
    if ray is None and gpus:
        raise InputError("--gpus is for --ray. Local --workers take this machine's GPUs in turn.")
    if ray is not None:
        require_ray()
        if workers > 1:
            raise InputError("With --ray, --cpus and --gpus decide how many runs go at a time.")


def _check_names(dataset: DomainDataset, *paths: StrPath) -> None:
    """The plan and the workers' tasks are JSON, which holds only text."""
    if bad := next(name_problems(dataset), None):
        raise InputError(f"{bad.path}: {bad.message}.")
    for path in (*paths, Path.cwd()):
        if not is_text(os.fspath(path)):
            raise InputError(f"{path}: a sweep needs this path to be UTF-8. Rename it.")


def _describe(dataset: DomainDataset, variants: Sequence[Variant]) -> None:
    """What shows without decoding. The rest is in each run's log."""
    problems = index_problems(dataset, any(v.settings.augment.flip for v in variants))
    for problem in problems[:_PROBLEMS_SHOWN]:
        log.warning("%s", problem)
    if len(problems) > _PROBLEMS_SHOWN:
        log.warning("%d more problems; 'modekit check' lists all", len(problems) - _PROBLEMS_SHOWN)
    log.info("Classes: %s", listing(dataset.classes, 100))


def _check_without_digests(folder: SweepFolder, dataset: DomainDataset) -> None:
    """The first release recorded no digests. Its runs, where they were kept, know the labels."""
    stored = folder.stored()
    if stored is None or stored.data or not folder.begun():
        return
    finished = {job.target: Run(folder.run(job)) for job in stored.jobs if folder.has(job)}
    for run in finished.values():
        if (run / Run.SPLIT).is_file() and (files := relabelled_since(run, dataset)):
            raise other_data(folder.path, f"Gone or relabelled: {listing(files, 3)}")
    unknown = "images" if all(stored.variants.values()) else "images and settings"
    log.warning("%s has no record of its %s, which are taken to be these", folder.path, unknown)


def _estimate(
    groups: Sequence[tuple[Variant, list[Task]]], classes: int, counts: dict[str, int], threads: int
) -> float:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        return sum(estimate.seconds_for(variant, own, classes, counts) for variant, own in groups)
    finally:
        torch.set_num_threads(before)
