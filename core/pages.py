"""HTML pages that need no network, and on which a user's text stays text."""

import base64
import io
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from PIL import Image

from modekit.core.depth import PixelRange
from modekit.core.images import Frame, Pixels, load_image, stored_range


def render(
    package: str | None,
    template: str,
    filters: Mapping[str, Any] | None = None,
    **values: object,
) -> str:
    from jinja2 import Environment, StrictUndefined

    assert package
    environment = Environment(autoescape=True, undefined=StrictUndefined)
    environment.filters |= filters or {}
    return environment.from_string(files(package).joinpath(template).read_text("utf-8")).render(
        values
    )


def data_url(content: io.BytesIO, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def picture_url(pixels: Pixels, side: int) -> str:
    """Scaled so that its longer side is `side`."""
    image, content = Image.fromarray(pixels), io.BytesIO()
    scale = side / max(image.size)
    width, height = (max(1, round(scale * length)) for length in image.size)
    image.resize((width, height)).save(content, "JPEG", quality=80)
    return data_url(content, "jpeg")


def thumbnail(path: str, side: int, pixel_range: PixelRange | None = None) -> str:
    """A whole image in a square. A deep one is stretched over its own range, if none is given."""
    frame = Frame((side, side), "pad", pixel_range or stored_range(path))
    return picture_url(load_image(path, frame), side)
