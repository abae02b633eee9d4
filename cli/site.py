"""`modekit diagnose`, `label` and `adapt`: a new site, from doubt to remedy."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Exit, Option

from modekit.cli.by_class import name_missed, show_classes
from modekit.cli.flags import Given, takes_reading
from modekit.cli.models import AnyModel, Device, Target, open_model
from modekit.cli.options import Assignments, SettingFlags
from modekit.cli.show import Json, between, percent, print_json, say, scored, table
from modekit.cli.training import MovedData, RunFolder

if TYPE_CHECKING:
    from modekit.core.labelling.scores import SiteScore
    from modekit.theory import Diagnosis
    from modekit.train import AdaptResult, AdaptScores

Baseline = Annotated[
    Path | None, Option(metavar="FOLDER", help="Compare with these, not with the sources.")
]
FailOn = Annotated[
    Literal["shifted", "far", "rate"] | None,
    Option(help="Exit with 3 at this verdict or worse. rate: far, or a class's changed rate."),
]
Report = Annotated[Path | None, Option(metavar="FILE.html", help="Write a report.")]
Seed = Annotated[int, Option(min=0, help="Decides which images are sampled.")]
_Labels = Annotated[
    Path | None, Option(metavar="FILE.csv", help="From 'modekit label', filled in.")
]

_ALARM = 3
_MOST_SHARES = 8


@takes_reading
def diagnose(
    model: AnyModel = None,
    target: Target = None,
    referee: Annotated[
        Path | None, Option(metavar="MODEL", help="A stronger model that checks the predictions.")
    ] = None,
    labels: _Labels = None,
    baseline: Baseline = None,
    history: Annotated[
        Path | None, Option(metavar="FILE.jsonl", help="Add this check to the earlier ones.")
    ] = None,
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
        history=history,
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
    changed = fail_on == "rate" and result.rate_changes
    if fail_on and (result.verdict in (fail_on, "far") or changed or not result.complete):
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
    if d.per_class:
        say()
        show_classes(d.per_class)
        name_missed(d.per_class, "at this site")


def show_known_site(site: "SiteScore") -> None:
    if site.accuracy is None:
        return say(f"No label has checked its accuracy at {site.name}.")
    figure = scored(site.accuracy, site.interval)
    say(f"Accuracy at {site.name}, cross-validated on {site.labels} labels: {figure}")
    name_missed(site.per_class, f"at {site.name}")


@takes_reading
def label(
    model: AnyModel = None,
    target: Target = None,
    count: Annotated[int, Option(help="The images to label in this round.")] = 50,
    out: Annotated[Path, Option(metavar="FILE.csv", help="One that exists is continued.")] = Path(
        "labels.csv"
    ),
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
    kept = f", after the {result.labelled} that have a label" * bool(result.labelled)
    say(f"Drew {result.images} images{kept}. Open {result.page} in a browser, and label them.")
    say(f"Save its file over {result.path}, or fill that in by hand. Then:")
    run, words = run_of(opened), ["--target", site.name, "--labels", result.path, *site.flags()]
    again = ["modekit", "diagnose", run.path if run else model, *words]
    say(f"  To measure the model: {command_line([*again, *['--seed', seed] * bool(seed)])}")
    if run:
        start = run.before_adapting()
        say(f"  To improve it too: {command_line(['modekit', 'adapt', start, *words])}")


@takes_reading
def adapt(
    run: RunFolder = None,
    target: Target = None,
    teacher: Annotated[
        Path | None, Option(metavar="MODEL", help="A stronger model that supplies pseudo-labels.")
    ] = None,
    labels: _Labels = None,
    out: Annotated[Path | None, Option(metavar="RUN", help="[default: under runs/]")] = None,
    steps: Annotated[
        int | None,
        Option(min=0, help="Fine-tuning steps, or 0 for none. [default: as needed]"),
    ] = None,
    assignments: Assignments = None,
    data: MovedData = None,
    *,
    reading: Given,
    device: Annotated[str | None, Option(metavar="DEVICE", help="[default: auto]")] = None,
    resume: Annotated[bool, Option("--resume", help="Resume an adaptation that stopped.")] = False,
    json: Json = False,
) -> None:
    """Adapt a run to a site. Labels choose the remedy, and say how good it is."""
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
    print_json(result) if json else _show_adapted(result, {**reading, "data": data})


def _show_adapted(result: "AdaptResult", options: dict[str, Any]) -> None:
    from modekit.core.console import command_line
    from modekit.core.data.reading import flags_of
    from modekit.core.run import Run

    def column(scores: "AdaptScores") -> list[str]:
        site = percent(scores.site_accuracy)
        site += f" ({between(scores.site_interval)})" if scores.site_interval else ""
        shares = (f"{scores.predicted[name]:.0%}" for name in moved)
        return [site, percent(scores.source_accuracy), percent(scores.teacher_agreement), *shares]

    def line(why: str, *words: object) -> None:
        say(f"{why}: {command_line(['modekit', *words])}")

    before, after = result.before, result.after
    moved = sorted(after.predicted, key=lambda k: -abs(after.predicted[k] - before.predicted[k]))
    moved = [name for name in after.predicted if name in moved[:_MOST_SHARES]]
    names = [
        f"Accuracy at the site, cross-validated on {after.site_labels} labels",
        "Accuracy on the sources",
        "Agreement with the teacher, on held-out images",
        *(f"Predicted as {name}" for name in moved),
    ]
    rows = zip(names, column(before), column(after), strict=True)
    table(["", "parent", "adapted"], [row for row in rows if row[1] != "-"])
    if after.per_class:
        say()
        show_classes(after.per_class, before.per_class)
    say()
    for note in result.notes:
        say(note)
    kept = "the parent's weights" if result.kept == "parent" else f"the remedy: {result.remedy}"
    say(f"Run: {result.run}, with {kept}")
    name_missed((before if result.kept == "parent" else after).per_class, "at this site")
    export = ["export", result.run, *flags_of({"data": options["data"]})]
    if not result.in_doubt:
        return line("To deploy it", *export)
    run = Run(result.run)
    asked, parent = run.manifest().adapt or {}, run.before_adapting()
    file = asked["labels"] if (asked.get("labels") or "").lower().endswith(".csv") else "labels.csv"
    site = ["--target", asked["target"], *flags_of(options)]
    if after.site_interval:
        say("It is not shown to be as good at this site as at its sources.")
        line(f"If {between(after.site_interval)} is enough, export it", *export)
    more = "more " * bool(asked.get("labels"))
    line(f"Label 50 {more}images", "label", parent, *site, "--out", file)
    line("Then adapt again", "adapt", parent, *site, "--labels", file)
