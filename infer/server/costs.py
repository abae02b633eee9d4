"""The memory that parsing a body or decoding a file may take, told without doing either.

Each figure is generous. It is infinite where a glance cannot tell, and where the decoder would
hold Python's interpreter lock for long.
"""

import io
import math

from PIL import Image, UnidentifiedImageError

from modekit.core.depth import TIFF_SIGNATURES
from modekit.core.dicom import is_dicom
from modekit.core.images import Frame, draft, open_header

_BYTES_A_PIXEL = {"JPEG": 9, "MPO": 9, "PNG": 9, "BMP": 9, "GIF": 9, "PPM": 12, "TIFF": 16}
_BYTES_A_PIXEL |= {"WEBP": 24}
_DEEP_BYTES_A_PIXEL = 24  # under a pixel range, 16-bit colours are decoded a second time
_COPIES, _MOST_COUNTED_BYTES = 4, 12_000_000
_SEPARATORS, _BYTES_AN_ITEM = b",[{%&", 100
_MOST_HEADER_READS, _MOST_HEADER_BYTES = 2000, 4_000_000
_START_OF_SCAN, _END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"


def of_multipart(body: bytes) -> float:
    """Any of its fields may be base64."""
    return _COPIES * len(body)


def of_text(text: bytes) -> float:
    """For JSON or a URL-encoded form, in which every item becomes a Python object."""
    if len(text) > _MOST_COUNTED_BYTES:
        return math.inf
    items = len(text) - len(text.translate(None, _SEPARATORS))
    return _COPIES * len(text) + _BYTES_AN_ITEM * items


def of_image(file: bytes, frame: Frame, max_pixels: int) -> float:
    """For `load_image`. A file that it refuses by the header costs nothing."""
    if is_dicom(io.BytesIO(file)):
        return math.inf
    header = _Header(file)
    try:
        with open_header(header) as image:
            if image.width * image.height > max_pixels:
                return 0
            if image.format in ("JPEG", "MPO"):
                if _streams(image, file, header.tell()):
                    draft(image, frame)
                return _of_pixels(image, frame) + len(file)
            return _of_pixels(image, frame) + 4 * len(file)
    except UnidentifiedImageError:  # for a TIFF, tifffile has a try
        return math.inf if file[:4] in TIFF_SIGNATURES else 0
    except Exception:  # whatever is wrong with it, load_image will say
        return math.inf


def _of_pixels(image: Image.Image, frame: Frame) -> float:
    each = _BYTES_A_PIXEL.get(image.format or "", math.inf)
    if frame.pixel_range and image.format in ("PNG", "TIFF"):
        each = _DEEP_BYTES_A_PIXEL
    resizing = max(image.size) * (64 + 4 * max(frame.size))  # the weights, and the first pass
    return each * image.width * image.height + resizing


def _streams(jpeg: Image.Image, file: bytes, scan: int) -> bool:
    """Whether a JPEG is one whole scan of all channels. Any other is held at its full size."""
    marker = scan - 8 - 2 * len(jpeg.getbands())
    single = not jpeg.info.get("progressive") and file.startswith(_START_OF_SCAN, marker)
    return single and file.rfind(_END_OF_IMAGE, scan) >= 0


class _LongHeader(Exception):
    """The header is itself costly to read."""


class _Header(io.BytesIO):
    """A file of which only a little may be read."""

    _reads = _bytes = 0

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self._reads, self._bytes = self._reads + 1, self._bytes + len(data)
        if self._reads > _MOST_HEADER_READS or self._bytes > _MOST_HEADER_BYTES:
            raise _LongHeader
        return data
