"""`modekit export`, `predict` and `evaluate`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from modekit.cli.flags import Given, PixelRange, takes_reading
from modekit.cli.models import Device, open_model
from modekit.cli.show import Json, percent, print_json, say, table
from modekit.cli.training import MovedData, RunFolder

if TYPE_CHECKING:
    from modekit.core import Evaluation
    from modekit.infer import Failure

_MISTAKES_SHOWN = 10


@takes_reading
def export(
    run: RunFolder = None,
    out: Annotated[
        Path | None, Option(metavar="FILE.onnx", help="[default: model.onnx in the run]")
    ] = None,
    precision: Annotated[
        Literal["fp32", "fp16", "int8"], Option(help="fp16 is for GPUs, and int8 for CPUs.")
    ] = "fp32",
    tolerance: Annotated[
        float, Option(help="The accuracy that may be lost, as a fraction.")
    ] = 0.01,
    data: MovedData = None,
    method: Annotated[
        str | None, Option(metavar="FILE.py:Class", help="Your own, if it changes the network.")
    ] = None,
    unknown: Annotated[
        bool, Option("--unknown", help="Add a rule that flags images of other classes.")
    ] = False,
    false_alarms: Annotated[
        float | None, Option(help="The share of known images that it may flag. [default: 0.05]")
    ] = None,
    accuracy: Annotated[
        float | None, Option(help="Store the confidence from which answers are this accurate.")
    ] = None,
    labelled: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Images to choose it on. [default: the validation images]"),
    ] = None,
    min_confidence: Annotated[float | None, Option(help="Or store this confidence.")] = None,
    triton: Annotated[
        Path | None, Option(metavar="FOLDER", help="Also add it to a Triton model repository.")
    ] = None,
    *,
    reading: Given,
    json: Json = False,
) -> None:
    """Write a run as one verified ONNX file."""
    from modekit import export as exporting
    from modekit.core.console import command_line

    result = exporting.export(
        run,
        out=out,
        precision=precision,
        tolerance=tolerance,
        data=data,
        method=method,
        unknown=unknown,
        false_alarms=false_alarms,
        accuracy=accuracy,
        labelled=labelled,
        min_confidence=min_confidence,
        triton=triton,
        **reading,
    )
    if json:
        return print_json(result)
    kind = "drawn" if result.accuracy is None else "validation"
    say(f"Wrote {result.path} ({result.precision}, {result.bytes / 1e6:.1f} MB)")
    say(
        f"On {result.images} {kind} images it gives the run's label for "
        f"{percent(result.agreement)}, and probabilities within "
        f"{result.max_probability_difference:.2g}"
    )
    if result.accuracy is not None:
        say(
            f"Accuracy: {percent(result.accuracy)}; the run's: {percent(result.reference_accuracy)}"
        )
    if result.unknown_above is not None:
        say(f"An image is unknown above a novelty of {result.unknown_above:.3f}")
    if result.min_confidence is not None:
        kept = (
            f", which leaves {percent(result.kept)} of the labelled images" if result.kept else ""
        )
        say(f"An answer is uncertain below a confidence of {result.min_confidence:.3f}{kept}")
    if result.triton:
        say(f"For Triton: tritonserver --model-repository {command_line([result.triton.parent])}")
    say(f"To serve it: modekit serve {command_line([result.path])}")


def predict(
    model: Annotated[Path, Argument(metavar="MODEL.onnx")],
    paths: Annotated[
        list[str],
        Argument(metavar="PATH...", help="Files, folders, patterns, or - for a list on stdin."),
    ],
    out: Annotated[
        Path | None, Option(metavar="FILE.csv|.jsonl", help="[default: standard output]")
    ] = None,
    format: Annotated[Literal["csv", "jsonl"] | None, Option(help="[default: by --out]")] = None,
    top_k: Annotated[int, Option(help="Labels for each image.")] = 1,
    probabilities: Annotated[bool, Option("--probabilities", help="Of all classes.")] = False,
    min_confidence: Annotated[
        float | None, Option(help="Mark those below as uncertain. [default: the file's]")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Keep the rows that --out has.")] = False,
    pixel_range: PixelRange = None,
    device: Device = "auto",
    batch_size: Annotated[int | None, Option(help="[default: 8 on a CPU, 64 on a GPU]")] = None,
    json: Json = False,
) -> None:
    """Label images with an ONNX file."""
    from modekit import infer

    try:
        result = infer.predict(
            model,
            paths,
            out=out or (None if json else sys.stdout),
            format=format,
            top_k=top_k,
            probabilities=probabilities,
            min_confidence=min_confidence,
            resume=resume,
            keep=json,
            pixel_range=pixel_range,
            device=device,
            batch_size=batch_size,
        )
    except KeyboardInterrupt:
        advice = f" The finished rows are in {out}: add --resume to go on." if out else ""
        print(f"Stopped.{advice}", file=sys.stderr)
        raise Exit(1) from None
    if json:
        print_json(result)
    elif out:
        say(f"Wrote {result.images} predictions to {out}")
    _exit_if_any(result.failures)


def _exit_if_any(failures: "list[Failure]") -> None:
    if failures:
        print(f"Error: {len(failures)} of the images could not be read.", file=sys.stderr)
        raise Exit(2)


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
    *,
    reading: Given,
    device: Device = "auto",
    json: Json = False,
) -> None:
    """Score a run or an ONNX file on labelled images."""
    from modekit import core

    result = core.evaluate(
        open_model(model, device),
        folder,
        include_seen=include_seen,
        confusion=confusion,
        mistakes=mistakes,
        report=report,
        **reading,
    )
    print_json(result) if json else _show(result)
    if report and not json:
        say(f"\nWrote {report}")
    _exit_if_any(result.failures)


def _show(result: "Evaluation") -> None:
    say(f"Accuracy: {percent(result.accuracy)} on {result.images} images")
    say(f"Its 95% interval: {_between(result.accuracy_interval)}")
    if result.includes_seen:
        say(f"It was trained or validated on {result.trained_on} of them, which flatters it.")
    elif result.trained_on:
        say(f"Left out: {result.trained_on} images that it was trained or validated on.")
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
            [[n, percent(a), _between(intervals[n])] for n, a in result.per_domain.items()],
        )
        say()
    table(
        ["class", "images", "precision", "recall"],
        [
            [n, s.images, percent(s.precision), percent(s.recall)]
            for n, s in result.per_class.items()
        ],
    )
    say()
    table(
        ["confidence from", "kept", "accuracy"],
        [[row.min_confidence, percent(row.kept), percent(row.accuracy)] for row in result.coverage],
    )
    if worst := result.mistakes[:_MISTAKES_SHOWN]:
        say(f"\nThe most confident of {len(result.mistakes)} mistakes (--mistakes lists all):")
        table(
            ["path", "label", "predicted", "confidence"],
            [[m.path, m.label, m.predicted, percent(m.confidence)] for m in worst],
            left=3,
        )


def _show_rules(result: "Evaluation") -> None:
    if unknown := result.unknown:
        say(f"Flagged as unknown: {percent(unknown.false_alarms)} of the model's own classes")
        if unknown.images:
            found = f"{percent(unknown.detected)} of {unknown.images} images"
            say(f"Of the classes that it lacks: {found}, with an AUROC of {unknown.auroc:.3f}")
    if accepted := result.accepted:
        say(
            f"Without a flag: {percent(accepted.share)} of all images, with an accuracy of "
            f"{percent(accepted.accuracy)} ({_between(accepted.accuracy_interval)})\n"
        )


def _between(interval: tuple[float, float]) -> str:
    return " to ".join(map(percent, interval))
