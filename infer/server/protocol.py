"""The Open Inference Protocol (KServe v2) over HTTP, with its binary and classification extensions.

The tensors have the graph's own names, so a client of this server also works with Triton.
"""

import base64
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, NonNegativeInt, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from modekit.core.card import Card
from modekit.core.errors import explain, listing
from modekit.core.images import ImageError, ImageTooLarge, Pixels
from modekit.infer.predictor import Prediction
from modekit.infer.server.service import Service

VERSION = "1"
EXTENSIONS = ["binary_tensor_data", "classification"]
_HEADER_LENGTH = "Inference-Header-Content-Length"
_DTYPES = {"FP32": "<f4", "BOOL": "?", "BYTES": "O"}


class _Parameters(BaseModel):
    binary_data_size: NonNegativeInt | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: NonNegativeInt = 0


class _Output(BaseModel):
    name: str
    parameters: _Parameters = _Parameters()


class _Input(_Output):
    shape: list[NonNegativeInt]
    datatype: str
    data: list[Any] = []


class _Request(BaseModel):
    id: str | None = None
    parameters: _Parameters = _Parameters()
    inputs: tuple[_Input]
    outputs: list[_Output] = []


def model_metadata(name: str, card: Card) -> dict[str, object]:
    outputs = [
        {"name": output, "datatype": datatype, "shape": [-1, width]}
        for output, (datatype, width) in _outputs(card).items()
    ]
    return {
        "name": name,
        "versions": [VERSION],
        "platform": "onnx_onnxv1",
        "inputs": [{"name": "image", "datatype": "UINT8", "shape": [-1, *card.size, 3]}],
        "outputs": outputs,
    }


def _outputs(card: Card) -> dict[str, tuple[str, int]]:
    """Each is the attribute of that name of a `Prediction`."""
    outputs = {"probabilities": ("FP32", len(card.classes)), "label": ("BYTES", 1)}
    if card.min_confidence is not None:
        outputs["uncertain"] = ("BOOL", 1)
    if card.unknown:
        outputs |= {"novelty": ("FP32", 1), "unknown": ("BOOL", 1)}
    return outputs


async def infer(service: Service, name: str, request: Request) -> Response:
    card, header_length = service.predictor.card, request.headers.get(_HEADER_LENGTH)
    async with service.body(request) as body:
        asked, images = await service.in_thread(lambda: _parse(service, body, header_length))
        outcomes = await service.predict(images)
    for position, outcome in enumerate(outcomes):
        if isinstance(outcome, ImageError):
            status = 413 if isinstance(outcome, ImageTooLarge) else 400
            raise HTTPException(status, f"Image {position} cannot be read: {outcome.cause}.")
    predictions = [outcome for outcome in outcomes if isinstance(outcome, Prediction)]

    tensors, blobs = [], []
    for output in asked.outputs or [_Output(name=known) for known in _outputs(card)]:
        datatype, values = _values(output, predictions, card)
        tensor = {"name": output.name, "datatype": datatype, "shape": values.shape}
        binary = output.parameters.binary_data
        if asked.parameters.binary_data_output if binary is None else binary:
            blobs.append(_packed(values))
            tensors.append(tensor | {"parameters": {"binary_data_size": len(blobs[-1])}})
        else:
            tensors.append(tensor | {"data": values.ravel().tolist()})
    reply = {"model_name": name, "model_version": VERSION, "outputs": tensors}
    header = json.dumps(reply if asked.id is None else reply | {"id": asked.id}).encode()
    if not blobs:
        return Response(header, media_type="application/json")
    length = {_HEADER_LENGTH: str(len(header))}
    return Response(b"".join([header, *blobs]), 200, length, "application/octet-stream")


def _parse(
    service: Service, body: bytes, header_length: str | None
) -> tuple[_Request, Sequence[bytes | Pixels]]:
    card = service.predictor.card
    try:
        end = len(body) if header_length is None else int(header_length)
        asked = _Request.model_validate_json(body[:end])
        names = [output.name for output in asked.outputs]
        if len(set(names) & _outputs(card).keys()) < len(names):
            raise ValueError(f"name each output once, from: {listing(_outputs(card))}")
        [tensor], binary = asked.inputs, body[end:]
        if tensor.name != "image" or tensor.datatype not in ("UINT8", "BYTES") or not tensor.shape:
            raise ValueError("the one input is 'image': UINT8 pixels, or BYTES with image files")
        if (tensor.parameters.binary_data_size or 0) != len(binary):
            raise ValueError(f"binary_data_size does not match the {len(binary)} bytes of data")
        service.check_count(tensor.shape[0])
        if tensor.datatype == "UINT8":
            return asked, list(_pixels(tensor, binary, card))
        return asked, _files(tensor, binary)
    except (ValueError, TypeError) as error:
        cause = explain(error) if isinstance(error, ValidationError) else str(error)
        raise HTTPException(400, f"Not a valid inference request: {cause[:500]}.") from None


def _pixels(tensor: _Input, binary: bytes, card: Card) -> Pixels:
    if tensor.shape[1:] != [*card.size, 3] or not tensor.shape[0]:
        raise ValueError(f"the shape must be [n, {listing(card.size)}, 3], not {tensor.shape}")
    if binary:
        return np.frombuffer(binary, np.uint8).reshape(tensor.shape)
    values = np.array(tensor.data, object).ravel()  # as text, one long item would widen them all
    if not all(type(value) is int and 0 <= value <= 255 for value in values):
        raise ValueError("UINT8 data must be whole numbers from 0 to 255")
    return values.astype(np.uint8).reshape(tensor.shape)


def _files(tensor: _Input, binary: bytes) -> list[bytes]:
    """In binary, each file follows its length. In JSON it is base64 text."""
    count, start, files = tensor.shape[0], 0, list[bytes]()
    while start < len(binary) and len(files) < count:
        end = start + 4 + int.from_bytes(binary[start : start + 4], "little")
        files.append(binary[start + 4 : end])
        start = end
    if not binary:
        files = [
            base64.b64decode(text, validate=True) for text in np.array(tensor.data, object).flat
        ]
    if start != len(binary) or not 0 < count == len(files) == math.prod(tensor.shape):
        raise ValueError(f"the data is not one file for each row of the shape {tensor.shape}")
    return files


def _values(output: _Output, predictions: list[Prediction], card: Card) -> tuple[str, NDArray[Any]]:
    datatype, width = _outputs(card)[output.name]
    values = np.array([getattr(each, output.name) for each in predictions], _DTYPES[datatype])
    if output.name == "probabilities" and (count := output.parameters.classification):
        ranked = [
            [f"{row[i]:f}:{i}:{card.classes[i]}" for i in np.argsort(-row, kind="stable")[:count]]
            for row in values
        ]
        return "BYTES", np.array(ranked, object)
    return datatype, values.reshape(-1, width)


def _packed(values: NDArray[Any]) -> bytes:
    if values.dtype != object:
        return values.tobytes()
    texts = (text.encode(errors="backslashreplace") for text in values.flat)
    return b"".join(len(text).to_bytes(4, "little") + text for text in texts)
