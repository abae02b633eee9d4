"""Images of more than 8 bits a channel, as microscopes and thermal cameras write them."""

import math
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageMode

from modekit.core.errors import InputError

PixelRange = tuple[float, float]
Samples = NDArray[Any]

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TIFF_KINDS = (("MINISBLACK", 1), ("MINISWHITE", 1), ("RGB", 3), ("RGB", 4))
_BAND_PIXELS = 2**20
_PNG_BIT_DEPTH = 24  # the place of that byte in the file


class UnsupportedImage(Exception):
    """The file may be sound, but it gives no picture."""


def parse_range(given: str | Sequence[float]) -> PixelRange:
    """The values of black and of white, from a pair or from text such as `0,4095`."""
    try:
        low, high = map(float, given.strip("[]()").split(",") if isinstance(given, str) else given)
        if low < high and math.isfinite(high - low):
            return low, high
    except (TypeError, ValueError):
        pass
    raise InputError(f"--pixel-range {given}: give the values of black and of white, as in 0,4095.")


def deep_samples(image: Image.Image, file: IO[bytes] | None = None) -> Samples | None:
    """The values, if they have more than 8 bits. Pillow cuts colours to 8: `file` has the rest."""
    if image.mode.startswith(("I", "F")):
        image.load()  # which turns a TIFF upright, and so may change its size
        dtype = np.dtype(ImageMode.getmode(image.mode).typestr)
        values = np.empty((image.height, image.width), dtype)
        for rows in bands(*values.shape):
            values[rows] = image.crop((0, rows.start, image.width, rows.stop))
        tags = image.getexif() if image.format == "TIFF" else {}
        if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # Pillow inverts 8 bits alone
            return _inverted(values, int(np.max(tags[ExifTags.Base.BitsPerSample])))
        return values
    if file and image.format == "TIFF":
        bits = np.max(image.getexif().get(ExifTags.Base.BitsPerSample, 1))
        return read_tiff(file)[0] if bits > 8 else None
    if file and image.format == "PNG":
        file.seek(0)
        if file.read(_PNG_BIT_DEPTH + 1)[-1] > 8:
            from imagecodecs import png_decode

            file.seek(0)
            return np.asarray(png_decode(file.read()))
    return None


def read_tiff(file: IO[bytes], max_pixels: float = math.inf) -> tuple[Samples, int]:
    """The first page of a TIFF that Pillow cannot give, and its EXIF orientation."""
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(file, name="image.tif") as tiff:
        if not tiff.pages:
            raise EOFError("its directory of images is missing, so it may be cut off")
        page = tiff.pages.first
        if page.imagewidth * page.imagelength > min(max_pixels, Image.MAX_IMAGE_PIXELS or math.inf):
            raise Image.DecompressionBombError
        colours = getattr(page.photometric, "name", "unknown")
        if (colours, page.samplesperpixel) not in _TIFF_KINDS:
            raise UnsupportedImage(
                f"a TIFF with {page.samplesperpixel} channels ({colours}): save it as grey or RGB"
            )
        if page.dtype is None or page.dtype.kind not in "uif" or page.imagedepth > 1:
            raise UnsupportedImage(f"a TIFF of {page.dtype} values in the shape {page.shape}")
        if page.compression not in tifffile.TIFF.DECOMPRESSORS:
            name = getattr(page.compression, "name", page.compression)
            raise UnsupportedImage(f"a TIFF whose compression ({name}) has no decoder installed")
        values = page.asarray(maxworkers=1)
        if colours == "MINISWHITE":
            values = _inverted(values, page.bitspersample)
        planar = page.axes.startswith("S")
        orientation = int(page.tags.valueof("Orientation", 1))
        return np.moveaxis(values, 0, -1) if planar else values, orientation


def _inverted(values: Samples, bits: int) -> Samples:
    """For a TIFF in which zero is white."""
    white = {"u": 2**bits - 1, "i": -1, "f": 1}[values.dtype.kind]
    return np.subtract(white, values, out=values if values.flags.writeable else None)


def fitting_range(low: float, high: float) -> PixelRange | None:
    """For images whose values run from `low` to `high`. None where the default suits them."""
    whole = float(low).is_integer() and float(high).is_integer() and high > 1
    for bits in (8, 10, 12, 14, 16) if whole else (0,):
        white = max(1, 2**bits - 1)
        if low >= 0 and high <= white and high - low >= white / 5:
            return None if bits in (0, 16) else (0, white)
    margin = (high - low) / 10  # for the images that were not looked at
    return (max(0, low - margin) if low >= 0 else low - margin), high + margin


def eight_bit(values: Samples, pixel_range: PixelRange | None) -> NDArray[np.uint8]:
    """Scale the range to 0..255. By default it is 0..1 for floats, and 16 bits for integers."""
    if values.dtype == np.uint8:
        return values
    if values.shape[2:] in ((2,), (4,)):  # the range is not that of the alpha channel
        alpha = eight_bit(values[..., -1], None)
        return np.dstack([eight_bit(values[..., :-1], pixel_range), alpha])
    low, high = pixel_range or (0, 1 if values.dtype.kind == "f" else 65535)
    if pixel_range is None and np.nanmax(values) > high:
        raise UnsupportedImage(
            f"its values run from {np.nanmin(values):g} to {np.nanmax(values):g}, so white is "
            "unknown: give --pixel-range LOW,HIGH"
        )
    levels = np.empty(values.shape, np.uint8)
    for rows in bands(*values.shape[:2]):
        scaled = np.subtract(values[rows], low, dtype=np.float32).clip(0, high - low)
        scaled *= np.float32(255 / (high - low))
        levels[rows] = np.nan_to_num(scaled, copy=False).round(out=scaled)
    return levels


def bands(height: int, width: int) -> Iterator[slice]:
    """An image's rows in groups, so that converting it takes no further copy of the whole."""
    step = max(1, _BAND_PIXELS // max(1, width))
    return (slice(top, min(top + step, height)) for top in range(0, height, step))
