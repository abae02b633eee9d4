"""The sweep itself: plan it, and make the runs that it lacks."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from modekit.core.console import log
from modekit.core.data.dataset import DomainDataset
from modekit.core.data.names import domain_key, is_text, name_key
from modekit.core.data.problems import index_problems, name_problems
from modekit.core.errors import InputError, listing
from modekit.core.files import StrPath, require_empty
from modekit.core.run import Run
from modekit.core.stopping import interruptible
from modekit.train.config.layers import gather
from modekit.train.data.dataset import Dataset
from modekit.train.data.sources import refuse_doubts
from modekit.train.data.sources import report as report_problems
from modekit.train.hardware import distributed
from modekit.train.hardware.seeds import forked_rng
from modekit.train.sweep.cluster import require_ray, run_on_ray
from modekit.train.sweep.estimate import try_variant
from modekit.train.sweep.folder import SETS, SweepFolder, sweeps_in
from modekit.train.sweep.local import run_locally, threads_each
from modekit.train.sweep.records import other_data
from modekit.train.sweep.tasks import Task, plan_tasks, shard_of
from modekit.train.sweep.variants import read_variants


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
    data: StrPath | Sequence[StrPath],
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
        data: A folder of images or a CSV table, or several. Each then has a folder in `out`.
        out: A new folder, or a sweep to go on with.
        methods: Methods, `auto`, or variants of `config`. By default all its variants.
        targets: By default each domain in turn. `SET/DOMAIN` names one data set's.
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
    folders = _folders([data] if isinstance(data, str | os.PathLike) else data, Path(out))
    begun = (each.stored() for each in [*sweeps_in(Path(out)).values(), *folders.values()])
    defaults = next((each.defaults for each in begun if each and each.defaults), None)
    flags = gather(None, None, settings or {})
    plans, tasks, found = [], list[Task](), set[str]()
    for place, folder in folders.items():
        protocol, variants, defaults = read_variants(
            given, preset, config, flags, folder.begun(), defaults, gpus > 0
        )
        dataset = Dataset(place, variants[0].settings.data)
        _check_names(dataset.index, place, out)
        if folder.path != Path(out) and (targets := protocol.targets):
            found |= (named := _targets_in(dataset.index, folder.path.name, targets)).keys()
            if place == list(folders)[-1] and (lacking := set(targets) - found):
                raise InputError(f"No data set has the target {listing(sorted(lacking))}.")
            if not named:
                continue
            protocol = protocol.model_copy(update={"targets": tuple(named.values())})
        manifest, own_tasks = plan_tasks(dataset, protocol, variants, folder, defaults)
        folder.extended(manifest)
        _check_without_digests(folder, dataset.index)
        flips = any(variant.settings.augment.flip is True for variant in variants)
        refuse_doubts(problems := index_problems(dataset.index, flips))
        report_problems(problems)
        log.info("Classes: %s", listing(dataset.index.classes, 100))
        plans.append((folder, manifest, dataset.index, variants))
        tasks += own_tasks
    tasks.sort(key=lambda task: (task.job.seed, task.job.draw))  # so that a table can be read early
    tasks = tasks if shard is None else shard_of(tasks, shard)
    left = [task for task in tasks if not task.folder.has(task.job)]
    finished = len(tasks) - len(left)

    with forked_rng(), _threads(threads_each(workers, cpus)):
        seconds = sum(
            try_variant(variant, its, index, timed=dry_run)
            for folder, _, index, variants in plans
            for variant in variants
            if (its := [t for t in left if (t.folder, t.job.variant) == (folder, variant.name)])
        )
    if dry_run:
        return SweepResult(
            Path(out), len(tasks), finished, [], seconds / min(workers, len(left) or 1)
        )
    for folder, manifest, *_ in plans:
        folder.extend(manifest)
        log.info("Logs: %s", folder.path / "logs")
    log.info("Runs: %d, of which %d are finished", len(tasks), finished)
    failures = []

    def report(task: Task, failure: str | None) -> None:
        nonlocal finished
        if failure:
            failures.append(FailedRun(task.job.name, failure, task.folder.log(task.job)))
            log.warning("%s failed: %s", task.job.name, failure)
        else:
            finished += 1
            log.info("Finished %d of %d: %s", finished, len(tasks), task.job.name)

    with interruptible("repeat the command"):
        if ray is None:
            run_locally(left, report, workers, cpus)
        elif left:
            run_on_ray(left, report, ray, cpus or 1, gpus)
    return SweepResult(Path(out), len(tasks), finished, failures)


def _folders(places: Sequence[StrPath], out: Path) -> dict[StrPath, SweepFolder]:
    if len(places) == 1 and not sweeps_in(out):
        return {places[0]: SweepFolder(out)}
    paths = [Path(os.path.abspath(place)) for place in places]  # noqa: PTH100 (a link keeps its name)
    names = [path.stem if path.is_file() else path.name for path in paths]
    if not names or len({name.lower() for name in names}) < len(names):
        raise InputError(
            f"Give data sets of different names, not {listing(names) or 'none'}. "
            "A link to a folder can have another name."
        )
    if (out / "sweep.json").exists():
        raise InputError(
            f"{out} is a sweep on one data set. To add others, move it to NEW/{SETS}/NAME, with "
            "the name of its data set, and give NEW as --out."
        )
    if not (out / SETS).is_dir():
        require_empty(out)
    return {
        place: SweepFolder(out / SETS / name) for place, name in zip(places, names, strict=True)
    }


def _targets_in(dataset: DomainDataset, name: str, targets: Sequence[str]) -> dict[str, str]:
    """Those that this data set has, each with its domain."""
    known = {domain_key(domain): domain for domain in dataset.domain_names}
    keys = {target: domain_key(target.removeprefix(f"{name}/")) for target in targets}
    return {target: known[key] for target, key in keys.items() if key in known}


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


def _check_without_digests(folder: SweepFolder, dataset: DomainDataset) -> None:
    """An early sweep of format 1 has none. Its runs, where they were kept, know the labels."""
    stored = folder.stored()
    if stored is None or stored.data or not folder.begun():
        return
    finished = {job.target: Run(folder.run(job)) for job in stored.jobs if folder.has(job)}
    now = {entry.file: name_key(entry.label) for entry in dataset.entries}
    for split in (run.split() for run in finished.values() if (run / Run.SPLIT).is_file()):
        then = zip(split.files, (name_key(split.classes[i]) for i in split.labels), strict=True)
        if files := [file for file, label in then if now.get(file) != label]:
            raise other_data(folder.path, f"Gone or relabelled: {listing(files, 3)}")
    unknown = "images" if all(stored.variants.values()) else "images and settings"
    log.warning("%s has no record of its %s, which are taken to be these", folder.path, unknown)


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
