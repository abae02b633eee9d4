"""The Open Inference Protocol (KServe v2) over HTTP, with its binary and classification extensions.

The tensors have the graph's own names, so a client of this server also works with Triton.
"""

import json
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from modekit.core.card import Card
from modekit.core.errors import listing
from modekit.core.images import ImageError, ImageTooLarge
from modekit.infer.predictor import Prediction
from modekit.infer.server import costs
from modekit.infer.server.service import Service
from modekit.infer.server.tensors import Asked, Images, Output, invalid, read_bare, read_request

VERSION = "1"
EXTENSIONS = ["binary_tensor_data", "classification", "model_configuration"]
_HEADER_LENGTH = "Inference-Header-Content-Length"
_DTYPES = {"FP32": "<f4", "BOOL": "?", "BYTES": "O"}


def model_metadata(name: str, card: Card) -> dict[str, object]:
    outputs = [
        {"name": output, "datatype": datatype, "shape": [-1, width]}
        for output, (datatype, width) in _declared(card).items()
    ]
    return {
        "name": name,
        "versions": [VERSION],
        "platform": "onnx_onnxv1",
        "inputs": [{"name": "image", "datatype": "UINT8", "shape": [-1, *card.size, 3]}],
        "outputs": outputs,
    }


def model_config(name: str, card: Card, most_images: int) -> dict[str, object]:
    """The same as Triton's `ModelConfig`, in which a shape leaves out the batch."""
    image = {"name": "image", "data_type": "TYPE_UINT8", "format": "FORMAT_NHWC"}
    outputs = [
        {"name": output, "data_type": f"TYPE_{datatype}", "dims": [width]}
        for output, (datatype, width) in _declared(card).items()
    ]
    return {
        "name": name,
        "platform": "onnxruntime_onnx",
        "backend": "onnxruntime",
        "max_batch_size": most_images,
        "input": [image | {"dims": [*card.size, 3]}],
        "output": outputs,
    }


def _declared(card: Card) -> dict[str, tuple[str, int]]:
    """Triton's image client knows a classifier by its single output, so `label` is not listed.

    With an operating point it is, as the probabilities no longer tell it.
    """
    return {k: kind for k, kind in _outputs(card).items() if k != "label" or card.operating_point}


def _outputs(card: Card) -> dict[str, tuple[str, int]]:
    """Each is the attribute of that name of a `Prediction`."""
    outputs = {"probabilities": ("FP32", len(card.classes)), "label": ("BYTES", 1)}
    if card.min_confidence is not None:
        outputs["uncertain"] = ("BOOL", 1)
    if card.unknown:
        outputs |= {"novelty": ("FP32", 1), "unknown": ("BOOL", 1)}
    return outputs


async def infer(service: Service, name: str, request: Request) -> Response:
    card = service.predictor.card
    async with service.receiving(request, partial(_read, service, request)) as (asked, images):
        names = [output.name for output in asked.outputs]
        if len(set(names) & _outputs(card).keys()) < len(names):
            raise invalid(f"name each output once, from: {listing(_outputs(card))}")
        outcomes = await service.predict(images)
    for position, outcome in enumerate(outcomes):
        if isinstance(outcome, ImageError):
            status = 413 if isinstance(outcome, ImageTooLarge) else 400
            raise HTTPException(status, f"Image {position} cannot be read: {outcome.cause}.")
    predictions = [outcome for outcome in outcomes if isinstance(outcome, Prediction)]

    tensors, blobs = [], []
    for output in asked.outputs or [Output(name=known) for known in _outputs(card)]:
        datatype, values = _values(output, predictions, card)
        tensor = {"name": output.name, "datatype": datatype, "shape": values.shape}
        binary = output.parameters.binary_data
        if asked.parameters.binary_data_output if binary is None else binary:
            blobs.append(_packed(values))
            tensors.append(tensor | {"parameters": {"binary_data_size": len(blobs[-1])}})
        else:
            tensors.append(tensor | {"data": values.ravel().tolist()})
    reply: dict[str, Any] = {"model_name": name, "model_version": VERSION, "outputs": tensors}
    if blank := [str(position) for position, each in enumerate(predictions) if each.blank]:
        reply["parameters"] = {"blank": ",".join(blank)}
    header = json.dumps(reply if asked.id is None else reply | {"id": asked.id}).encode()
    if not blobs:
        return Response(header, media_type="application/json")
    length = {_HEADER_LENGTH: str(len(header))}
    return Response(b"".join([header, *blobs]), 200, length, "application/octet-stream")


async def _read(service: Service, request: Request, body: bytes) -> tuple[Asked, Images]:
    size, given = service.predictor.card.size, request.headers.get(_HEADER_LENGTH)
    if given is None:
        length = len(body)
    elif not given.isdecimal() or len(given) > 20 or (length := int(given)) > len(body):
        raise invalid(f"{_HEADER_LENGTH} must be a number from 0 to the body's length")
    elif length == 0:
        return read_bare(body, size)
    work = partial(read_request, body, length, size, service.limits.max_queue)
    return await service.readers.parse(work, lambda: costs.of_text(body[:length]))


def _values(output: Output, predictions: list[Prediction], card: Card) -> tuple[str, NDArray[Any]]:
    datatype, width = _outputs(card)[output.name]
    values = np.array([getattr(each, output.name) for each in predictions], _DTYPES[datatype])
    if output.name == "probabilities" and (count := output.parameters.classification):
        ranked = [
            [f"{row[i]:f}:{i}:{card.classes[i]}" for i in each.ranking(card.classes, count)]
            for row, each in zip(values, predictions, strict=True)
        ]
        return "BYTES", np.array(ranked, object)
    return datatype, values.reshape(-1, width)


def _packed(values: NDArray[Any]) -> bytes:
    if values.dtype != object:
        return values.tobytes()
    texts = (text.encode(errors="backslashreplace") for text in values.flat)
    return b"".join(len(text).to_bytes(4, "little") + text for text in texts)
