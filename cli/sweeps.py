"""`modekit sweep` and `modekit table`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from modekit.cli import options, show
from modekit.cli.show import Json, print_json, say


@options.takes_settings
def sweep(
    data: Annotated[list[Path], Argument(metavar="DATA...", help="Folders of images, or tables.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder, or a sweep to resume.")],
    methods: Annotated[
        str | None,
        Option(metavar="A,B", help="Methods, auto, or variants. [default: --config's variants]"),
    ] = None,
    targets: Annotated[
        str | None, Option("--targets", "--target", metavar="A,B", help="[default: each domain]")
    ] = None,
    seeds: Annotated[int | None, Option(metavar="N", help="How many. [default: 3]")] = None,
    draws: Annotated[
        int | None,
        Option(metavar="N", help="The defaults, and N - 1 random settings. [default: 1]"),
    ] = None,
    shared_draws: Annotated[
        bool | None, Option("--shared-draws", help="The same draws for every target.")
    ] = None,
    leave_one_out: Annotated[
        bool | None, Option("--leave-one-out", help="Add runs for leave-one-domain-out selection.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Count the runs, and time them.")] = False,
    workers: Annotated[int, Option(metavar="N", help="Runs at a time, on this machine.")] = 1,
    shard: Annotated[str | None, Option(metavar="I/N", help="One part, for a job array.")] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Run on a Ray cluster.")] = None,
    cpus: Annotated[int | None, Option(metavar="N", help="Cores for each run.")] = None,
    gpus: Annotated[float, Option(metavar="X", help="With --ray: GPUs for each run.")] = 0,
    *,
    settings: options.SettingFlags,
    preset: options.Preset = None,
    config: options.Config = None,
    json: Json = False,
) -> None:
    """Train methods for each target and seed. Repeat the command to go on."""
    from modekit.train import sweep as sweeps

    result = sweeps.sweep(
        data,
        out=out,
        methods=methods,
        targets=targets,
        seeds=seeds,
        draws=draws,
        shared_draws=shared_draws,
        leave_one_out=leave_one_out,
        preset=preset,
        config=config,
        settings=settings.merged(),
        dry_run=dry_run,
        workers=workers,
        shard=shard,
        ray=ray,
        cpus=cpus,
        gpus=gpus,
    )
    if json:
        print_json(result)
    else:
        say(f"Runs: {result.runs}, of which {result.finished} are finished")
        if result.estimated_seconds is not None:
            say(f"The rest takes about {_duration(result.estimated_seconds)} on this machine")
        for failure in result.failures:
            say(f"Failed: {failure.run}: {failure.message} (see {failure.log})")
    if result.failures:
        raise Exit(1)


def _duration(seconds: float) -> str:
    return f"{seconds / 60:.1f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"


def table(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Sweeps on the same data.")],
    select: Annotated[
        Literal["validation", "leave-one-out", "oracle"],
        Option(help="What chooses the settings and the checkpoint."),
    ] = "validation",
    baseline: Annotated[
        str | None, Option(metavar="NAME", help="The row to compare with. [default: erm]")
    ] = None,
    metric: Annotated[Literal["accuracy", "balanced-accuracy"], Option()] = "accuracy",
    errors: Annotated[
        Literal["standard", "domainbed"], Option(help="DomainBed's, as published, are smaller.")
    ] = "standard",
    format: Annotated[Literal["text", "markdown", "latex", "csv", "json"], Option()] = "text",
    json: Json = False,
) -> None:
    """Print the means and standard errors of sweeps."""
    from modekit.train import sweep as sweeps
    from modekit.train.sweep.render import caption, grids, is_of_settings

    result = sweeps.table(folders, select=select, baseline=baseline, metric=metric, errors=errors)
    if json or format == "json":
        return print_json(result)
    if format != "text":
        return say(sweeps.format_table(result, format).removesuffix("\n"))
    say(caption(result))
    for header, *rows in grids(result):
        say()
        show.table(header, rows, left=len(header) if is_of_settings(header) else 1)
