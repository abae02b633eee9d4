"""`modekit export`, `predict` and `embed`."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, BadParameter, Exit, Option

from modekit.cli.by_class import show_point
from modekit.cli.flags import Given, PixelRange, takes_reading
from modekit.cli.models import Device, open_model
from modekit.cli.show import Json, percent, print_json, say
from modekit.cli.site import show_known_site
from modekit.cli.training import MovedData, RunFolder

if TYPE_CHECKING:
    from modekit.infer import Failure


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
        str | None,
        Option(metavar="FILE.py:Class", help="Your own method, if it changes the network."),
    ] = None,
    unknown: Annotated[
        bool, Option("--unknown", help="Add a rule that flags images of other classes.")
    ] = False,
    false_alarms: Annotated[
        float | None, Option(help="The share of known images that it may flag. [default: 0.05]")
    ] = None,
    recall: Annotated[
        list[str] | None,
        Option(metavar="CLASS=X", help="Store the threshold that assures this recall."),
    ] = None,
    cost: Annotated[
        list[str] | None,
        Option(metavar="CLASS=N", help="Store the cheapest one, if a miss costs N false alarms."),
    ] = None,
    accuracy: Annotated[
        float | None, Option(help="Store the confidence threshold for this accuracy.")
    ] = None,
    labelled: Annotated[
        Path | None,
        Option(
            metavar="FOLDER",
            help="Labelled images to choose thresholds on. [default: the run's own]",
        ),
    ] = None,
    min_confidence: Annotated[float | None, Option(help="Store this confidence instead.")] = None,
    embeddings: Annotated[
        bool, Option("--embeddings", help="Add an output with the features, for 'modekit embed'.")
    ] = False,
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
        recall=_by_class(recall, "--recall"),
        cost=_by_class(cost, "--cost"),
        accuracy=accuracy,
        labelled=labelled,
        min_confidence=min_confidence,
        embeddings=embeddings,
        triton=triton,
        **reading,
    )
    if json:
        return print_json(result)
    kind = "drawn" if result.accuracy is None else "validation"
    say(f"Wrote {result.path} ({result.precision}, {result.bytes / 1e6:.1f} MB)")
    say(
        f"On {result.images} {kind} images it agrees with the run on "
        f"{percent(result.agreement)}, and probabilities within "
        f"{result.max_probability_difference:.2g}"
    )
    if site := result.site:
        show_known_site(site)
    elif result.accuracy is not None:
        say(
            f"Accuracy on the sources: {percent(result.accuracy)}; "
            f"the run's: {percent(result.reference_accuracy)}"
        )
    if result.unknown_above is not None:
        say(f"An image is unknown above a novelty of {result.unknown_above:.3f}")
    if result.min_confidence is not None:
        kept = (
            f", which leaves {percent(result.kept)} of the labelled images" if result.kept else ""
        )
        say(f"A prediction is uncertain below a confidence of {result.min_confidence:.3f}{kept}")
    if point := result.operating_point:
        show_point(point, "On the images used to choose it")
        if point.useless:
            return say(
                "Lower the recall, or improve the model with more labels: see 'modekit adapt'."
            )
    if result.triton:
        say(f"For Triton: tritonserver --model-repository {command_line([result.triton.parent])}")
    doubted = "Its accuracy at its site is in doubt. To serve it anyway"
    why = doubted if site and site.in_doubt else "To serve it"
    say(f"{why}: modekit serve {command_line([result.path])}")


def _by_class(texts: list[str] | None, flag: str) -> dict[str, float] | None:
    if not texts:
        return None
    if len(texts) > 1:
        raise BadParameter(
            "A file can hold a threshold for only one class. Give the option once.", param_hint=flag
        )
    name, _, number = texts[0].rpartition("=")
    with suppress(ValueError):
        if name:
            return {name: float(number)}
    example = "defective=0.95" if flag == "--recall" else "defective=20"
    raise BadParameter(f"'{texts[0]}' is not CLASS=NUMBER, as in {example}.", param_hint=flag)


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
        float | None, Option(help="Flag lower confidences as uncertain. [default: the file's]")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Keep the rows in --out, and add the rest.")
    ] = False,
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
    exit_if_any(result.failures)


def exit_if_any(failures: "list[Failure]") -> None:
    if failures:
        print(f"Error: {len(failures)} of the images could not be read.", file=sys.stderr)
        raise Exit(2)


def embed(
    model: Annotated[Path, Argument(metavar="RUN|MODEL.onnx")],
    folder: Annotated[str, Argument(metavar="FOLDER", help="Or a file, a pattern or -.")],
    out: Annotated[Path, Option(metavar="FILE.npz")] = Path("embeddings.npz"),
    pixel_range: PixelRange = None,
    device: Device = "auto",
    json: Json = False,
) -> None:
    """Write the features of images to a NumPy file."""
    from modekit import core

    result = core.embed(open_model(model, device), folder, out=out, pixel_range=pixel_range)
    if json:
        print_json(result)
    else:
        say(f"Wrote {result.images} embeddings of {result.size} numbers to {result.path}")
    exit_if_any(result.failures)
