"""`modekit evaluate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, BadParameter, Exit, Option

from modekit.cli.by_class import name_missed, show_classes, show_point
from modekit.cli.deploy import exit_if_any
from modekit.cli.flags import Given, takes_reading
from modekit.cli.models import Device, open_model
from modekit.cli.show import Json, between, percent, print_json, say, table

if TYPE_CHECKING:
    from modekit.core import Evaluation
    from modekit.core.evaluation.against import Against

_IMAGES_SHOWN = 10
_ALARM = 3


@takes_reading
def evaluate(
    model: Annotated[Path, Argument(metavar="RUN|MODEL.onnx")],
    folder: Annotated[Path, Argument(metavar="FOLDER", help="Labelled images, or a table.")],
    confusion: Annotated[
        Path | None, Option(metavar="FILE.png", help="Draw the confusion matrix.")
    ] = None,
    mistakes: Annotated[
        Path | None, Option(metavar="FILE.csv", help="List the files that it got wrong.")
    ] = None,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Write a page that shows the mistakes.")
    ] = None,
    include_seen: Annotated[
        bool, Option("--include-seen", help="Also score images that it was trained on.")
    ] = False,
    against: Annotated[
        Path | None, Option(metavar="MODEL", help="Compare it with this one, image by image.")
    ] = None,
    margin: Annotated[
        float | None,
        Option(help="Ignore smaller differences. [default: 0.03, and 0.1 in a class]"),
    ] = None,
    fail_on: Annotated[
        Literal["worse", "unclear"] | None,
        Option(help="Exit with 3 if a row has this verdict, or worse."),
    ] = None,
    *,
    reading: Given,
    device: Device = "auto",
    json: Json = False,
) -> None:
    """Score a run or an ONNX file on labelled images."""
    from modekit import core

    if fail_on and not against:
        raise BadParameter("It needs --against, the model to compare with.", param_hint="--fail-on")
    result = core.evaluate(
        open_model(model, device),
        folder,
        include_seen=include_seen,
        against=open_model(against, device) if against else None,
        margin=margin,
        confusion=confusion,
        mistakes=mistakes,
        report=report,
        **reading,
    )
    if json:
        print_json(result)
    else:
        _show(result)
        if result.against:
            _show_against(result.against, str(against))
        if report:
            say(f"\nWrote {report}")
    exit_if_any(result.failures)
    rows = result.against.rows if fail_on and result.against else []
    if any(row.verdict in (fail_on, "worse") for _, row in rows):
        raise Exit(_ALARM)


def _show(result: "Evaluation") -> None:
    say(f"Accuracy: {percent(result.accuracy)} on {result.images} images")
    say(f"Its 95% interval: {between(result.accuracy_interval)}")
    if result.includes_seen:
        say(
            f"It was trained or validated on {result.trained_on} of them, which inflates its score."
        )
    elif result.trained_on:
        who = "one of the models" if result.against else "it"
        say(f"Left out: {result.trained_on} images that {who} was trained or validated on.")
    if result.adapted_to:
        sites = ", ".join(result.adapted_to)
        say(f"The model was adapted to {sites}. A score there is not that of an unseen domain.")
    say(f"Balanced accuracy: {percent(result.balanced_accuracy)}")
    say(f"Calibration error: {percent(result.calibration_error)}\n")
    _show_rules(result)
    if len(result.per_domain) > 1:
        intervals = result.per_domain_interval
        table(
            ["domain", "accuracy", "95% interval"],
            [[n, percent(a), between(intervals[n])] for n, a in result.per_domain.items()],
        )
        say()
    show_classes(result.per_class, most=None)
    say()
    table(
        ["confidence from", "kept", "accuracy"],
        [[row.min_confidence, percent(row.kept), percent(row.accuracy)] for row in result.coverage],
    )
    if worst := result.mistakes[:_IMAGES_SHOWN]:
        say(f"\nThe most confident of {len(result.mistakes)} mistakes (--mistakes lists all):")
        table(
            ["path", "label", "predicted", "confidence"],
            [[m.path, m.label, m.predicted, percent(m.confidence)] for m in worst],
            left=3,
        )
        say()
    name_missed(result.per_class)


def _show_rules(result: "Evaluation") -> None:
    if point := result.operating_point:
        show_point(point, "Here")
        if (assured := point.rule.recall) and point.recall_interval[1] < assured:
            say(f"The recall of {percent(assured)} does not hold here. Choose the threshold again.")
        say()
    if unknown := result.unknown:
        say(f"Flagged as unknown: {percent(unknown.false_alarms)} of the model's own classes")
        if unknown.images:
            found = f"{percent(unknown.detected)} of {unknown.images} images"
            say(f"Of images of other classes: {found}, with an AUROC of {unknown.auroc:.3f}")
    if accepted := result.accepted:
        say(
            f"Without a flag: {percent(accepted.share)} of all images, with an accuracy of "
            f"{percent(accepted.accuracy)} ({between(accepted.accuracy_interval)})\n"
        )


def _show_against(found: "Against", other: str) -> None:
    say(f"Against {other}, whose prediction differs on {len(found.differing)} images:")
    if shown := found.differing[:_IMAGES_SHOWN]:
        rows = [[each.path, each.label, each.predicted, each.other] for each in shown]
        table(["path", "label", "this", "other"], rows, left=4)
        say()
    table(
        ["", "images", "this", "other", "points", "95% interval", "margin", "verdict"],
        [
            [
                *(name, row.images, percent(row.accuracy), percent(row.other)),
                f"{100 * (row.accuracy - row.other):+.1f}",
                " to ".join(f"{100 * end:+.1f}" for end in row.interval),
                f"{100 * row.margin:g}",
                row.verdict,
            ]
            for name, row in found.rows
        ],
    )
    say(found.summary)
