"""The one decoder and the one resize, shared by training, inference and diagnosis."""

import io
import os
import struct
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from modekit.core.errors import InputError
from modekit.core.files import StrPath

Fit = Literal["squash", "pad", "crop"]
Pixels = NDArray[np.uint8]
ImageSource = StrPath | Image.Image | Pixels

MAX_PIXELS = 250_000_000
PADDING = (128, 128, 128)
_HEIF_SUFFIXES = (".heic", ".heif")
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp"),
    *(".avif", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm", *_HEIF_SUFFIXES),
)
# What Pillow's decoders raise on damaged files.
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, struct.error)


class ImageError(InputError):
    """An image cannot be read."""

    def __init__(self, path: str, cause: str) -> None:
        super().__init__(f"{path}: {cause}")
        self.path, self.cause = path, cause


@dataclass(frozen=True)
class Frame:
    """The size (height, width) that a model takes, and how an image reaches it."""

    size: tuple[int, int]
    fit: Fit = "squash"


def is_image_name(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def load_image(source: ImageSource, frame: Frame) -> Pixels:
    """An image as a viewer shows it, fitted to the frame: uint8 RGB, `[height, width, 3]`.

    Args:
        source: A path, a PIL image, or a uint8 array in grey, RGB or RGBA.
        frame: The size and the fit, such as a model's `card.frame`.

    Raises:
        InputError: The image cannot be read. The message gives the cause.
    """
    if isinstance(source, np.ndarray):
        return _render(_from_array(source), frame)
    name = "a PIL image" if isinstance(source, Image.Image) else os.fspath(source)
    try:
        if isinstance(source, Image.Image):
            return _render(source.copy(), frame)
        with Image.open(name, formats=_formats()) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            # A large JPEG decodes several times faster at a fraction of its size.
            image.draft(None, (2 * max(frame.size),) * 2)
            return _render(image, frame)
    except Image.DecompressionBombError as error:
        limit = f"larger than the limit of {MAX_PIXELS // 10**6} megapixels"
        raise ImageError(name, limit) from error
    except UnidentifiedImageError as error:
        raise ImageError(name, _why_unidentified(Path(name))) from error
    except _DAMAGE as error:
        raise ImageError(name, getattr(error, "strerror", None) or f"damaged ({error})") from error


@cache
def _formats() -> tuple[str, ...]:
    """Set Pillow up. Its other formats stay closed: some start outside programs."""
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    formats = ("JPEG", "PNG", "GIF", "BMP", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000")
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        return formats
    register_heif_opener()
    return (*formats, "HEIF")


def _why_unidentified(path: Path) -> str:
    if path.stat().st_size == 0:
        return "the file is empty"
    if path.suffix.lower() in _HEIF_SUFFIXES and "HEIF" not in _formats():
        return "HEIC needs modekit's extra 'heif': pip install pillow-heif"
    return "not an image in a known format"


def _from_array(array: Pixels) -> Image.Image:
    shaped = array.ndim >= 2 and array.size and array.shape[2:] in ((), (3,), (4,))
    if array.dtype != np.uint8 or not shaped:
        raise InputError(
            "An image array must be uint8, and [height, width], [height, width, 3] (RGB) or "
            f"[height, width, 4]. Got {array.dtype} {list(array.shape)}."
        )
    return Image.fromarray(array)


def _render(image: Image.Image, frame: Frame) -> Pixels:
    image.load()
    with suppress(*_DAMAGE):  # cameras write malformed EXIF, and viewers put up with it
        ImageOps.exif_transpose(image, in_place=True)
    profile = image.info.get("icc_profile")
    image = _opaque(_eight_bit(image))
    height, width = frame.size
    if frame.fit == "crop":
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    else:
        scale = min(width / image.width, height / image.height)
        inner = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
        size = inner if frame.fit == "pad" else (width, height)
        image = image.resize(size, Image.Resampling.BILINEAR)
    image = _srgb(image, profile)
    if image.size != (width, height):
        canvas = Image.new("RGB", (width, height), PADDING)
        canvas.paste(image, ((width - image.width) // 2, (height - image.height) // 2))
        image = canvas
    return np.array(image)


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale deep grey images, which Pillow's own conversion would clip to white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    white = 65535 if image.mode != "F" else 1
    if not image.mode.startswith("I;16") and np.nanmax(values) > white:
        raise ValueError(f"its values exceed {white}, so white is unknown: save it with 16 bits")
    grey = np.nan_to_num(values * np.float32(255 / white), copy=False)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey.clip(0, 255, out=grey).round(out=grey).astype(np.uint8))


def _opaque(image: Image.Image) -> Image.Image:
    """The image in grey, RGB or CMYK, with anything transparent laid over white."""
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        page = Image.new("RGB", image.size, "white")
        page.paste(layer, mask=layer)
        return page
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")


def _srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    transform = _transform(profile, image.mode) if profile else None
    return transform.apply(image) if transform else image.convert("RGB")


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    with suppress(ImageCms.PyCMSError, OSError):  # viewers ignore a broken profile too
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if not ImageCms.getProfileDescription(source).startswith("sRGB"):
            srgb, flags = ImageCms.createProfile("sRGB"), ImageCms.Flags.NOCACHE
            return ImageCms.buildTransform(source, srgb, mode, "RGB", flags=flags)
    return None
