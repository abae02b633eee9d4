"""From a run to one verified ONNX file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Unpack, get_args

import numpy as np
import onnx

from modekit.core.card import METADATA_KEY, Card
from modekit.core.comparison import held_out_accuracy
from modekit.core.console import log
from modekit.core.data.reading import Reading, with_range
from modekit.core.errors import InputError, ModekitError
from modekit.core.errors import unknown as unknown_name
from modekit.core.evaluation.operating_point import PointScores
from modekit.core.files import StrPath, remove_partials, replacing
from modekit.core.labelling.scores import SiteScore
from modekit.core.outputs import protect
from modekit.core.predictions import Predictions
from modekit.core.profile import with_validation
from modekit.core.scores import Integers
from modekit.export import threshold
from modekit.export.float16 import refuse_overflow, to_float16
from modekit.export.graph import trace
from modekit.export.int8 import to_int8
from modekit.export.novelty import Novelty, fit_novelty
from modekit.export.operating_point import ByClass, Goal
from modekit.export.triton import place_in, write_model
from modekit.export.verify import Comparison, compare, drawn_images
from modekit.train.engine.method import Method
from modekit.train.runs.images import RunImages
from modekit.train.runs.load import TrainedModel, load_run

Precision = Literal["fp32", "fp16", "int8"]

_FLOAT32_DIFFERENCE = 1e-3
_COMPARED_IMAGES, _SCORED_IMAGES = 256, 2000
_CALIBRATION_IMAGES = 256
_MEASURED_IMAGES = 64
_DRAWN_IMAGES = 16


@dataclass(frozen=True)
class ExportResult:
    """The file beside the torch model, on `images` of the sources' validation images.

    `agreement` is the share with the same label. The accuracies are None where the run's images
    were out of reach, and drawn ones stood in. `kept` is the share of the labelled images that
    reach a `min_confidence` which was chosen on them, and `triton` the model's folder there.
    `operating_point` has the rule of `recall` or `cost`, and its scores where it was chosen.
    """

    path: Path
    bytes: int
    precision: str
    max_probability_difference: float
    agreement: float
    images: int
    accuracy: float | None
    reference_accuracy: float | None
    unknown_above: float | None = None
    min_confidence: float | None = None
    kept: float | None = None
    triton: Path | None = None
    operating_point: PointScores | None = None
    embedding_size: int | None = None
    site: SiteScore | None = None


def export(
    run: StrPath | None = None,
    *,
    out: StrPath | None = None,
    precision: Precision = "fp32",
    tolerance: float = 0.01,
    data: StrPath | None = None,
    method: str | type[Method] | None = None,
    unknown: bool = False,
    false_alarms: float | None = None,
    recall: ByClass = None,
    cost: ByClass = None,
    accuracy: float | None = None,
    labelled: StrPath | None = None,
    min_confidence: float | None = None,
    embeddings: bool = False,
    triton: StrPath | None = None,
    **reading: Unpack[Reading],
) -> ExportResult:
    """Write a run, by default the last one, as an ONNX file. It gets its name once it is verified.

    Args:
        run: A run's folder.
        out: The file to write. By default it lies in the run.
        precision: `fp16` is for GPUs, and `int8` for CPUs.
        tolerance: The validation accuracy that the file may lose, as a fraction.
        data: The new place of a data set that has moved.
        method: The user's own method, where it has changed the network.
        unknown: Add the output `novelty`, and a threshold for images of other classes.
        false_alarms: The share of held-out sources' images that this may flag. By default 0.05.
        recall: Store the threshold that assures one class's recall, as in `{"defective": 0.95}`.
        cost: Or the one of least expected cost, where a miss is worth so many false alarms.
        accuracy: Store the confidence from which the file reaches this accuracy.
        labelled: The images to choose those on. By default the sources' validation images, but for
            `recall` and `cost` the labels of an adapted run's site.
        min_confidence: In place of `accuracy`, store this confidence.
        embeddings: Add the output `embeddings`, with the features that the head reads.
        triton: A model repository, to which the file is added under its own name.
        reading: How to read `labelled`, as for `check`. The file stores a `pixel_range`.

    Returns:
        The file's path and size, and how closely it follows the torch model.

    Raises:
        InputError: The run cannot be opened, its images are needed and gone, or the labelled
            images cannot assure the `accuracy` or the `recall`.
        ModekitError: The file fails its verification. None is left behind.
    """
    _check_request(precision, tolerance, unknown, false_alarms)
    threshold.check_request(accuracy, min_confidence, labelled, bool(recall or cost))
    model = load_run(run, device="cpu", method=method)
    path = _destination(model, out, precision)
    in_triton = None if triton is None else place_in(Path(triton), path)
    site = None if labelled is None else threshold.index_labelled(labelled, model.card, reading)
    images = RunImages(model.run, model.card.frame, data)
    goal = Goal.of(recall, cost, model.card.classes)
    thresholds = threshold.Thresholds.of(model.run, accuracy, goal, site)
    if data is not None or precision != "fp32" or unknown or thresholds.on_validation:
        images.required()
    rows = _validation_rows(images, thresholds, precision)
    ranged = with_range(model, reading.get("pixel_range")).card
    same_answers = precision != "int8" and ranged.frame == model.card.frame
    thresholds.check(ranged, images.labels[rows], same_answers)

    adapted = tuple(each.shortened() for each in model.card.adapted)
    card = ranged.model_copy(update={"precision": precision, "adapted": adapted})
    card = card.model_copy(update={"held_out_accuracy": held_out_accuracy(model)})
    novelty = None
    if unknown:
        novelty, rule = fit_novelty(model, images, false_alarms)
        card = card.with_rules(unknown=rule)
    if min_confidence is not None:
        card = card.with_rules(min_confidence=min_confidence)
    if embeddings:
        size = model.features(drawn_images(card.frame, 1)).shape[1]
        card = card.with_rules(embedding_size=size)
    graph = _graph(model, novelty, embeddings, precision, images)
    with replacing(path) as partial:
        _save(graph, card, partial)
        unverified, found = card, _verify(model, novelty, partial, images, rows, precision)
        exported = reference = None
        if images.present:
            labels, domains = images.labels[rows], images.domains[rows]
            exported = Predictions.of(found.exported, labels, domains)
            reference = Predictions.of(found.reference, labels).accuracy
            _check_accuracy(exported, reference, precision, tolerance)
            if precision != "fp32":
                card = _with_shifted_rule(with_validation(card, exported), found)
        chosen = thresholds.choose(card, partial, exported)
        if (card := chosen.card) is not unverified:
            _save(graph, card, partial)
    if thresholds.on_validation:
        log.warning(
            "A threshold that is chosen on the validation images holds at the sources only. For a "
            "new site, give --labelled images of it"
        )
    if in_triton:
        write_model(in_triton, path, card)
    return ExportResult(
        path=path,
        bytes=path.stat().st_size,
        precision=precision,
        max_probability_difference=found.difference,
        agreement=found.agreement,
        images=len(found.exported),
        accuracy=exported.accuracy if exported else None,
        reference_accuracy=reference,
        unknown_above=card.unknown.threshold if card.unknown else None,
        min_confidence=card.min_confidence,
        kept=chosen.kept,
        triton=in_triton,
        operating_point=chosen.point,
        embedding_size=card.embedding_size,
        site=SiteScore.of(card),
    )


def _check_request(
    precision: str, tolerance: float, unknown: bool, false_alarms: float | None
) -> None:
    if precision not in get_args(Precision):
        raise unknown_name("precision", precision, get_args(Precision))
    if not 0 <= tolerance <= 1:
        raise InputError(f"--tolerance is a fraction between 0 and 1, not {tolerance}.")
    if false_alarms is not None and not unknown:
        raise InputError("--false-alarms is for --unknown.")
    if false_alarms is not None and not 0 < false_alarms < 1:
        raise InputError(f"--false-alarms is a fraction between 0 and 1, not {false_alarms}.")


def _destination(model: TrainedModel, out: StrPath | None, precision: Precision) -> Path:
    name = "model.onnx" if precision == "fp32" else f"model-{precision}.onnx"
    path = model.run / name if out is None else Path(out)
    if path.suffix.lower() != ".onnx":
        raise InputError(f"--out {path}: the name must end in .onnx.")
    protect(path, "model")
    remove_partials(path.parent)
    return path


def _validation_rows(
    images: RunImages, thresholds: threshold.Thresholds, precision: Precision
) -> Integers:
    rows = _sample(images.validation, len(images.validation))
    if not thresholds.on_validation:
        return rows[: _COMPARED_IMAGES if precision == "fp32" else _SCORED_IMAGES]
    reach = thresholds.goal.reach(images.labels[rows]) if thresholds.goal else 0
    return rows[: max(_SCORED_IMAGES, reach)]


def _graph(
    model: TrainedModel,
    novelty: Novelty | None,
    embeddings: bool,
    precision: Precision,
    images: RunImages,
) -> onnx.ModelProto:
    log.info("Tracing %s", model.card.backbone)
    graph = trace(model, novelty, embeddings)
    if precision == "fp16":
        measured = images.batches(_sample(images.training, _MEASURED_IMAGES))
        graph = to_float16(graph, [*measured, drawn_images(model.card.frame, _DRAWN_IMAGES)])
        refuse_overflow(graph, images.batches(_sample(images.validation, _MEASURED_IMAGES)))
    elif precision == "int8":
        log.info("Calibrating on the sources' training images")
        graph = to_int8(graph, images.batches(_sample(images.training, _CALIBRATION_IMAGES)))
    return graph


def _verify(
    model: TrainedModel,
    novelty: Novelty | None,
    file: Path,
    images: RunImages,
    rows: Integers,
    precision: Precision,
) -> Comparison:
    if images.present:
        found = compare(model, novelty, file, images.batches(rows), len(rows))
    else:
        log.warning("The run's images are gone, so synthetic ones verify the file. See --data")
        drawn = drawn_images(model.card.frame, _DRAWN_IMAGES)
        found = compare(model, novelty, file, [drawn], len(drawn))
    difference = np.abs([*found.novelty_shifts, found.difference, found.embedding_difference]).max()
    if precision == "fp32" and not difference <= _FLOAT32_DIFFERENCE:
        raise ModekitError(
            f"The ONNX graph of {model.card.backbone} differs from the torch model by "
            f"{difference:.2g} in an output. No file was written."
        )
    return found


def _check_accuracy(found: Predictions, reference: float, precision: str, tolerance: float) -> None:
    if reference - found.accuracy > tolerance + 1e-9:
        raise ModekitError(
            f"In {precision} the accuracy falls from {reference:.1%} to {found.accuracy:.1%} on "
            f"{len(found)} validation images, by more than --tolerance {tolerance:g}. "
            "No file was written. Take a higher precision, or raise the tolerance."
        )


def _with_shifted_rule(card: Card, found: Comparison) -> Card:
    """Rounding noise makes every image look a little more novel, so the threshold follows."""
    if card.unknown is None:
        return card
    shifted = card.unknown.threshold + float(found.novelty_shifts.mean())
    return card.with_rules(unknown=card.unknown.model_copy(update={"threshold": shifted}))


def _sample(rows: Integers, count: int) -> Integers:
    return np.random.default_rng(0).permutation(rows)[:count]


def _save(graph: onnx.ModelProto, card: Card, path: Path) -> None:
    onnx.helper.set_model_props(graph, {METADATA_KEY: card.model_dump_json()})
    onnx.checker.check_model(graph, full_check=True)
    onnx.save(graph, path, format="protobuf")
