"""An inference request of the Open Inference Protocol, from its bytes to images."""

import json
import math
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError, model_validator
from starlette.exceptions import HTTPException

from modekit.core.errors import explain, listing
from modekit.core.images import Pixels
from modekit.infer.server.encodings import check_count, from_base64

Images = Sequence[bytes | Pixels]

_MOST_ITEMS = 16  # of a shape, and of the outputs


class _Message(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        """KServe's clients send null for each optional field that they leave out."""
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


class _Parameters(_Message):
    binary_data_size: NonNegativeInt | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: NonNegativeInt = 0


class Output(_Message):
    name: str
    parameters: _Parameters = _Parameters()


class Asked(_Message):
    """A request without its input."""

    id: str | None = None
    parameters: _Parameters = _Parameters()
    outputs: Annotated[list[Output], Field(max_length=_MOST_ITEMS, fail_fast=True)] = []


class _Input(Output):
    shape: Annotated[list[NonNegativeInt], Field(max_length=_MOST_ITEMS, fail_fast=True)]
    datatype: str
    data: Any = None


class _Request(Asked):
    inputs: tuple[_Input]


def read_bare(body: bytes, size: tuple[int, int]) -> tuple[Asked, Images]:
    """A tensor without a header: one image's pixels, or else an image file."""
    asked = Asked(parameters=_Parameters(binary_data_output=True))
    if len(body) == 3 * math.prod(size):
        return asked, [np.frombuffer(body, np.uint8).reshape(*size, 3)]
    return asked, [body]


def read_request(
    body: bytes, header_length: int, size: tuple[int, int], most: int
) -> tuple[Asked, Images]:
    """`size` is the model's, and `most` the number of images that a request may hold."""
    try:
        request = _Request.model_validate(json.loads(body[:header_length]))
        [tensor], binary = request.inputs, memoryview(body)[header_length:]
        if tensor.name != "image" or tensor.datatype not in ("UINT8", "BYTES") or not tensor.shape:
            raise ValueError("the one input is 'image': UINT8 pixels, or BYTES with image files")
        if (tensor.parameters.binary_data_size or 0) != len(binary):
            raise ValueError(f"binary_data_size does not match the {len(binary)} bytes of data")
        if not binary and not isinstance(tensor.data, list):
            raise ValueError("the input has no list of data")
        check_count(tensor.shape[0], most)
        asked = Asked(id=request.id, parameters=request.parameters, outputs=request.outputs)
        if tensor.datatype == "UINT8":
            return asked, list(_pixels(tensor, binary, size))
        return asked, _files(tensor, binary)
    except (ValueError, TypeError, RecursionError) as error:
        cause = explain(error) if isinstance(error, ValidationError) else str(error)
        raise invalid(cause) from None


def invalid(cause: str) -> HTTPException:
    return HTTPException(400, f"Not a valid inference request: {cause[:500]}.")


def _pixels(tensor: _Input, binary: memoryview, size: tuple[int, int]) -> Pixels:
    if tensor.shape[1:] != [*size, 3] or not tensor.shape[0]:
        raise ValueError(f"the shape must be [n, {listing(size)}, 3], not {tensor.shape}")
    if binary:
        return np.frombuffer(binary, np.uint8).reshape(tensor.shape)
    try:
        values = bytes(_flattened(tensor))
    except (TypeError, ValueError):
        values = b""
    if not values or bool in set(map(type, _flattened(tensor))):
        raise ValueError("UINT8 data must be whole numbers from 0 to 255")
    return np.frombuffer(values, np.uint8).reshape(tensor.shape)


def _files(tensor: _Input, binary: memoryview) -> list[bytes]:
    """In binary, each file follows its length. In JSON it is base64 text."""
    count, start, files = tensor.shape[0], 0, list[bytes]()
    while start < len(binary) and len(files) < count:
        end = start + 4 + int.from_bytes(binary[start : start + 4], "little")
        files.append(bytes(binary[start + 4 : end]))
        start = end
    if not binary:
        files = list(map(from_base64, islice(_flattened(tensor), count + 1)))
    if start != len(binary) or not 0 < count == len(files) == math.prod(tensor.shape):
        raise ValueError(f"the data is not one file for each row of the shape {tensor.shape}")
    return files


def _flattened(tensor: _Input) -> Iterator[Any]:
    """The data may be flat, or nested as deeply as its shape."""
    values, first = iter(tensor.data), tensor.data
    for _ in tensor.shape:
        if not first or not isinstance(first := first[0], list):
            break
        values = chain.from_iterable(values)
    return values
