"""From a run to one verified ONNX file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import onnx

from modekit.core.card import METADATA_KEY, Card
from modekit.core.console import log
from modekit.core.errors import InputError, ModekitError, unknown
from modekit.core.files import StrPath, check_output, remove_partials, replacing
from modekit.core.predictions import Predictions
from modekit.core.profile import with_validation
from modekit.core.scores import Integers
from modekit.export.float16 import refuse_overflow, to_float16
from modekit.export.graph import trace
from modekit.export.precision import to_int8
from modekit.export.verify import compare, drawn_images
from modekit.train.engine.method import Method
from modekit.train.runs.images import RunImages
from modekit.train.runs.load import load_run

Precision = Literal["fp32", "fp16", "int8"]

_FLOAT32_DIFFERENCE = 1e-3
_VERIFIED_IMAGES = {"fp32": 256, "fp16": 2000, "int8": 2000}
_CALIBRATION_IMAGES = 256
_MEASURED_IMAGES = 64
_DRAWN_IMAGES = 16


@dataclass(frozen=True)
class ExportResult:
    """The file beside the torch model, on `images` of the sources' validation images.

    `agreement` is the share with the same label. The accuracies are None where the run's images
    were out of reach, and drawn ones stood in.
    """

    path: Path
    bytes: int
    precision: str
    max_probability_difference: float
    agreement: float
    images: int
    accuracy: float | None
    reference_accuracy: float | None


def export(
    run: StrPath | None = None,
    *,
    out: StrPath | None = None,
    precision: Precision = "fp32",
    tolerance: float = 0.01,
    data: StrPath | None = None,
    method: str | type[Method] | None = None,
) -> ExportResult:
    """Write a run, by default the newest, as an ONNX file. It gets its name once it is verified.

    Args:
        run: A run's folder.
        out: The file to write. By default it lies in the run.
        precision: `fp16` is for GPUs, and `int8` for CPUs.
        tolerance: The validation accuracy that the file may lose, as a fraction.
        data: The new place of a data set that has moved.
        method: The user's own method, where it has changed the network.

    Returns:
        The file's path and size, and how closely it follows the torch model.

    Raises:
        InputError: The run cannot be opened, or a lower precision lacks the run's images.
        ModekitError: The file fails its verification. None is left behind.
    """
    if precision not in get_args(Precision):
        raise unknown("precision", precision, get_args(Precision))
    if not 0 <= tolerance <= 1:
        raise InputError(f"--tolerance is a fraction between 0 and 1, not {tolerance}.")
    model = load_run(run, device="cpu", method=method)
    name = "model.onnx" if precision == "fp32" else f"model-{precision}.onnx"
    path = model.run / name if out is None else Path(out)
    if path.suffix.lower() != ".onnx":
        raise InputError(f"--out {path}: the name must end in .onnx.")
    check_output(path)
    remove_partials(path.parent)
    images = RunImages(model.run, model.card.frame, data)
    real = images.present or data is not None or precision != "fp32"
    rows = _sample(images.validation, _VERIFIED_IMAGES[precision])
    if real:
        images.required()
    else:
        log.warning("The run's images are gone, so drawn ones verify the file. See --data")

    log.info("Tracing %s", model.card.backbone)
    graph = trace(model)
    if precision == "fp16":
        measured = images.batches(_sample(images.training, _MEASURED_IMAGES))
        graph = to_float16(graph, [*measured, drawn_images(model.card.frame, _DRAWN_IMAGES)])
        refuse_overflow(graph, images.batches(rows[:_MEASURED_IMAGES]))
    elif precision == "int8":
        log.info("Calibrating on the sources' training images")
        graph = to_int8(graph, images.batches(_sample(images.training, _CALIBRATION_IMAGES)))

    card = model.card.model_copy(update={"precision": precision})
    with replacing(path) as partial:
        _save(graph, card, partial)
        batches = images.batches(rows) if real else [drawn_images(card.frame, _DRAWN_IMAGES)]
        found = compare(model, partial, batches, len(rows) if real else _DRAWN_IMAGES)
        if precision == "fp32" and not found.difference <= _FLOAT32_DIFFERENCE:
            raise ModekitError(
                f"The ONNX graph of {card.backbone} differs from the torch model by "
                f"{found.difference:.2g} in a probability. No file was written."
            )
        accuracy = reference = None
        if real:
            labels, domains = images.labels[rows], images.domains[rows]
            exported = Predictions.of(found.exported, labels, domains)
            accuracy = exported.accuracy
            reference = Predictions.of(found.reference, labels).accuracy
            if reference - accuracy > tolerance + 1e-9:
                raise ModekitError(
                    f"In {precision} the accuracy falls from {reference:.1%} to {accuracy:.1%} on "
                    f"{len(rows)} validation images, by more than --tolerance {tolerance:g}. "
                    "No file was written. Take a higher precision, or raise the tolerance."
                )
            if precision != "fp32":
                card = with_validation(card, exported)
                _save(graph, card, partial)
    return ExportResult(
        path=path,
        bytes=path.stat().st_size,
        precision=precision,
        max_probability_difference=found.difference,
        agreement=found.agreement,
        images=len(found.exported),
        accuracy=accuracy,
        reference_accuracy=reference,
    )


def _sample(rows: Integers, count: int) -> Integers:
    return np.random.default_rng(0).permutation(rows)[:count]


def _save(graph: onnx.ModelProto, card: Card, path: Path) -> None:
    onnx.helper.set_model_props(graph, {METADATA_KEY: card.model_dump_json()})
    onnx.checker.check_model(graph, full_check=True)
    onnx.save(graph, path, format="protobuf")
