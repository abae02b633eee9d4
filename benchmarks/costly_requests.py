"""The costliest requests that the server's default limits let in."""

import base64
import io
import json
from collections.abc import Callable
from functools import partial

import numpy as np
from PIL import Image

from modekit.infer.server import Limits

Request = tuple[str, bytes]

BYTES, SIDE = Limits().body_bytes - 1000, int(Limits().pixels ** 0.5)


def image(mode: str, size: tuple[int, int], kind: str, **options: object) -> Request:
    """Padded to the longest body."""
    Image.new(mode, size).save(file := io.BytesIO(), kind, **options)
    return "/predict", file.getvalue().ljust(BYTES, b"\0")


def tensor(shape: list[int], datatype: str, data: str) -> Request:
    start = json.dumps({"name": "image", "datatype": datatype, "shape": shape})[:-1]
    return "/v2/models/model/infer", f'{{"inputs": [{start}, "data": [{data}]}}]}}'.encode()


def pixels(size: tuple[int, int]) -> Request:
    one = json.dumps(np.zeros((*size, 3), int).tolist())
    count = min(BYTES // (len(one) + 1), Limits().max_queue)
    return tensor([count, *size, 3], "UINT8", ",".join([one] * count))


def many_files() -> Request:
    count = Limits().max_queue
    file = image("RGB", (200, 200), "JPEG")[1][: BYTES // count * 3 // 4 - 10]
    return "/predict", json.dumps([base64.b64encode(file).decode()] * count).encode()


def kinds(size: tuple[int, int]) -> dict[str, Callable[[], Request]]:
    """`size` is the model's."""
    square = (SIDE, SIDE)
    return {
        "pixels": partial(pixels, size),
        "nested": partial(tensor, [1], "BYTES", "[[[]]]," * (BYTES // 7) + "[]"),
        "tall": partial(image, "1", (1, Limits().pixels), "PNG"),
        "deep": partial(image, "I;16", square, "PNG", compress_level=1),
        "rgba": partial(image, "RGBA", square, "PNG", compress_level=1),
        "progressive": partial(image, "CMYK", square, "JPEG", progressive=True),
        "webp": partial(image, "RGBA", square, "WEBP", lossless=True, method=0, quality=0),
        "many": many_files,
    }
