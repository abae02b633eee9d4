"""`modekit diagnose`, `label` and `adapt`: a new site, from doubt to remedy."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Exit, Option

from modekit.cli.flags import Given, takes_reading
from modekit.cli.models import AnyModel, Device, Target, open_model
from modekit.cli.options import Assignments, SettingFlags
from modekit.cli.show import Json, percent, print_json, say, table
from modekit.cli.training import MovedData, RunFolder

if TYPE_CHECKING:
    from modekit.theory import Diagnosis
    from modekit.train import AdaptResult, AdaptScores

Baseline = Annotated[
    Path | None, Option(metavar="FOLDER", help="Compare with these, not with the sources.")
]
FailOn = Annotated[
    Literal["shifted", "far"] | None, Option(help="Exit with 3 at this verdict or worse.")
]
Report = Annotated[Path | None, Option(metavar="FILE.html", help="Write a report.")]
Seed = Annotated[int, Option(min=0, help="Decides which images are sampled.")]
_Labels = Annotated[
    Path | None, Option(metavar="FILE.csv", help="From 'modekit label', filled in.")
]

_ALARM = 3


@takes_reading
def diagnose(
    model: AnyModel = None,
    target: Target = None,
    referee: Annotated[
        Path | None, Option(metavar="MODEL", help="A stronger model, to judge the answers.")
    ] = None,
    labels: _Labels = None,
    baseline: Baseline = None,
    fail_on: FailOn = None,
    report: Report = None,
    data: MovedData = None,
    *,
    reading: Given,
    device: Device = "auto",
    seed: Seed = 0,
    json: Json = False,
) -> None:
    """Say what has changed at a site, and how accurate the model likely is there."""
    from modekit import theory
    from modekit.api import site_for
    from modekit.core.outputs import protect

    protect(report, "report")
    opened = open_model(model, device)
    result = theory.diagnose(
        opened,
        site_for(opened, target, seed, data, reading),
        baseline=baseline,
        referee=open_model(referee, device) if referee else None,
        labels=labels,
        seed=seed,
        **reading,
    )
    if not json:
        show_site(result)
        say("\nNext:")
        for line in result.advice:
            say("  " + line.replace(": ", ":\n    ", 1))
    conclude(result, report, fail_on, json)


def conclude(result: "Diagnosis", report: Path | None, fail_on: str | None, json: bool) -> None:
    from modekit.theory import write_report

    if report:
        write_report(result, report)
    if json:
        print_json(result)
    elif report:
        say(f"\nWrote {report}")
    if fail_on and (result.verdict in (fail_on, "far") or not result.complete):
        raise Exit(_ALARM)


def show_site(d: "Diagnosis") -> None:
    say(f"{d.target} is {d.verdict}. {d.reason}")
    for change in d.changes:
        say(f"- {change}")
    low, high = d.accuracy_range
    say(
        f"Estimated accuracy: {d.estimated_accuracy:.0%}, likely {low:.0%} to {high:.0%}. {d.basis}"
    )
    if d.labels and not d.labels.coverage:
        say(f"On {d.labels.images} labels, with no guarantee: {percent(d.labels.accuracy)}")
    if d.check:
        low, high = d.check.interval
        say(
            f"Check, on {d.check.images} images in class folders: "
            f"{percent(d.check.accuracy)} ({low:.0%} to {high:.0%})"
        )
    for note in d.notes:
        say(f"Note: {note}")


@takes_reading
def label(
    model: AnyModel = None,
    target: Target = None,
    count: Annotated[int, Option(help="The images to draw.")] = 50,
    out: Annotated[Path, Option(metavar="FILE.csv")] = Path("labels.csv"),
    data: MovedData = None,
    *,
    reading: Given,
    seed: Seed = 0,
    json: Json = False,
) -> None:
    """Draw a random sample of a site, and write a page on which to label it."""
    from modekit import core
    from modekit.api import site_for
    from modekit.core.console import command_line
    from modekit.core.run import run_of

    opened = open_model(model, "cpu")
    site = site_for(opened, target, seed, data, reading)
    result = core.label(opened, site, count=count, out=out, **reading)
    if json:
        return print_json(result)
    say(f"Drew {result.images} images. Open {result.page} in a browser, and label them.")
    say(f"Save its file over {result.path}, or fill that in by hand. Then:")
    own = run.path if (run := run_of(opened)) else model
    words = ["modekit", "diagnose", own, "--target", site.name, "--labels", result.path]
    say(f"  {command_line([*words, *site.flags(), *['--seed', seed] * bool(seed)])}")


@takes_reading
def adapt(
    run: RunFolder = None,
    target: Target = None,
    teacher: Annotated[
        Path | None, Option(metavar="MODEL", help="A stronger model, whose answers it learns.")
    ] = None,
    labels: _Labels = None,
    out: Annotated[Path | None, Option(metavar="RUN", help="[default: under runs/]")] = None,
    steps: Annotated[int | None, Option(help="[default: 200]")] = None,
    assignments: Assignments = None,
    data: MovedData = None,
    *,
    reading: Given,
    device: Annotated[str | None, Option(metavar="DEVICE", help="[default: auto]")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with one that stopped.")] = False,
    json: Json = False,
) -> None:
    """Fine-tune a run on a site's unlabelled images."""
    from modekit import train
    from modekit.train.hardware.cpu import keep_freed_memory

    keep_freed_memory()
    flags = {key: v for key, v in {"steps": steps, "device": device}.items() if v is not None}
    result = train.adapt(
        run,
        target=target,
        teacher=teacher,
        labels=labels,
        out=out,
        data=data,
        settings=SettingFlags(dict(flags), assignments or []).merged(),
        resume=resume,
        **reading,
    )
    print_json(result) if json else _show_adapted(result, reading)


def _show_adapted(result: "AdaptResult", reading: Given) -> None:
    from modekit.core.console import command_line
    from modekit.core.data.reading import flags_of

    def column(scores: "AdaptScores") -> list[str]:
        interval = " to ".join(f"{end:.0%}" for end in scores.site_interval or ())
        site = f"{percent(scores.site_accuracy)} ({interval})" if interval else "-"
        return [percent(scores.source_accuracy), site, percent(scores.teacher_agreement)]

    names = [
        "Accuracy on the sources",
        f"Accuracy at the site, on {result.after.site_labels} held-out labels",
        "Agreement with the teacher, on held-out images",
    ]
    rows = zip(names, column(result.before), column(result.after), strict=True)
    table(["", "parent", "adapted"], [row for row in rows if row[1] != "-"])
    for note in result.notes:
        say(note)
    say(f"Run: {result.run}" + (", with the parent's weights" if result.kept == "parent" else ""))
    if result.after.site_accuracy is None:
        words = ["modekit", "label", result.run, *flags_of(reading)]
        say(f"To be sure, label 50 images: {command_line(words)}")
    say(f"To deploy it: {command_line(['modekit', 'export', result.run])}")
