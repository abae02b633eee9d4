"""The one decoder and the one resize, shared by training, inference and diagnosis."""

import io
import logging
import os
import struct
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import islice
from math import prod
from pathlib import Path
from typing import IO, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from modekit.core import depth, dicom
from modekit.core.errors import InputError
from modekit.core.files import StrPath, open_bytes

Fit = Literal["squash", "pad", "crop"]
Interpolation = Literal["bilinear", "bicubic"]
Pixels = NDArray[np.uint8]
ImageSource = StrPath | bytes | Image.Image | Pixels
_Box = tuple[float, float, float, float]

MAX_PIXELS = 250_000_000
PADDING = (128, 128, 128)
_SIZES_READ = 64
_PIXELS_COPIED = 40_000_000  # a larger image is laid over white in bands, to save memory
_HEIF_SUFFIXES, _HEIF_BRANDS = (".heic", ".heif"), (b"ftyphei", b"ftypmif")
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp"),
    *(".avif", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm", *_HEIF_SUFFIXES),
    *dicom.SUFFIXES,
)
# What the decoders raise on damaged files.
_DAMAGE = (
    *(OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, struct.error),
    *(LookupError, ArithmeticError),
)
_ORIENTATION = ExifTags.Base.Orientation
_JPEG_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
_JPEG_FILLER = b"".join(
    b"\x5a" * 32 + bytes([0xFF, restart]) for restart in [*range(0xD0, 0xD8)] * 2
)


class ImageError(InputError):
    """An image cannot be read."""

    def __init__(self, path: str, cause: str) -> None:
        super().__init__(f"{path}: {cause}")
        self.path, self.cause = path, cause

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), (self.path, self.cause)


class ImageTooLarge(ImageError):
    """An image has more pixels than the limit."""


@dataclass(frozen=True)
class Frame:
    """The size (height, width) that a model takes, and how an image reaches it.

    `pixel_range` has the values of black and of white in images of more than 8 bits a channel.
    """

    size: tuple[int, int]
    fit: Fit = "squash"
    pixel_range: depth.PixelRange | None = None
    interpolation: Interpolation = "bilinear"


def is_image_name(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def load_image(source: ImageSource, frame: Frame, *, max_pixels: int = MAX_PIXELS) -> Pixels:
    """An image as a viewer shows it, fitted to the frame: uint8 RGB, `[height, width, 3]`.

    Args:
        source: A path, a file's bytes, a PIL image, or a uint8 array in grey, RGB or RGBA.
        frame: The size and the fit, such as a model's `card.frame`.
        max_pixels: A file with more is refused before it is decoded.

    Raises:
        InputError: The image cannot be read. The message gives the cause.
    """
    if isinstance(source, np.ndarray):
        return _render(_from_array(source), frame)
    name, most = _name_of(source), min(max_pixels, MAX_PIXELS)
    try:
        if isinstance(source, Image.Image):
            return _render(source.copy(), frame)
        with io.BytesIO(source) if isinstance(source, bytes) else open_bytes(name) as file:
            return _decode(file if file.seekable() else io.BytesIO(file.read()), frame, most)
    except Image.DecompressionBombError as error:
        limit = f"larger than the limit of {most / 10**6:g} megapixels"
        raise ImageTooLarge(name, limit) from error
    except MemoryError:
        raise ImageError(name, "too large for the memory that is left") from None
    except depth.UnsupportedImage as error:
        raise ImageError(name, str(error)) from error
    except ImportError as error:
        raise ImageError(name, "its decoder is missing: pip install imagecodecs") from error
    except UnidentifiedImageError as error:
        raise ImageError(name, _why_unidentified(source)) from error
    except _DAMAGE as error:
        raise ImageError(name, getattr(error, "strerror", None) or f"damaged ({error})") from error


def _name_of(source: StrPath | bytes | Image.Image) -> str:
    if isinstance(source, Image.Image):
        return "a PIL image"
    return "an image's bytes" if isinstance(source, bytes) else os.fspath(source)


def stored_size(path: str) -> tuple[int, int] | None:
    """The height and width in a file's header, if Pillow can read it."""
    with suppress(*_DAMAGE, Image.DecompressionBombError), open_bytes(path) as file:
        return open_header(file).size[::-1]
    return None


def typical_size(paths: Iterable[str]) -> tuple[int, int] | None:
    """The size of the median file by area, among the first few of a random sample."""
    sizes = sorted(filter(None, map(stored_size, islice(paths, _SIZES_READ))), key=prod)
    return sizes[len(sizes) // 2] if sizes else None


def stored_range(path: str) -> depth.PixelRange | None:
    """The least and the greatest value in a file of more than 8 bits a channel, if they differ."""
    with suppress(*_DAMAGE, ImportError, depth.UnsupportedImage), open_bytes(path) as file:
        try:
            values = depth.deep_samples(open_header(file), file)
        except UnidentifiedImageError:
            values = depth.read_tiff(file)[0]
        if values is not None:
            colours = np.atleast_3d(values)[..., :3]
            finite = colours[np.isfinite(colours)]
            low, high = float(finite.min()), float(finite.max())
            return (low, high) if low < high else None
    return None


def _decode(file: IO[bytes], frame: Frame, max_pixels: int) -> Pixels:
    if dicom.is_dicom(file):
        if (levels := dicom.shown(file, frame.pixel_range, max_pixels)) is None:
            raise Image.DecompressionBombError
        return _render(Image.fromarray(levels), frame)
    try:
        return _decode_with_pillow(file, frame, max_pixels)
    except _DAMAGE as error:
        file.seek(0)
        signature = file.read(4)
        if signature in depth.TIFF_SIGNATURES:
            values, orientation = depth.read_tiff(file, max_pixels)
            image = Image.fromarray(depth.eight_bit(values, frame.pixel_range))
            image.format = "TIFF"
            image.getexif()[_ORIENTATION] = orientation
            return _render(image, frame)
        cut_jpeg = signature.startswith(_JPEG_START) and "truncated" in str(error)
        if cut_jpeg and (whole := _ended(signature + file.read())):
            return _decode_with_pillow(whole, frame, max_pixels)
        raise


def _decode_with_pillow(file: IO[bytes], frame: Frame, max_pixels: int) -> Pixels:
    with open_header(file) as image:
        if image.width * image.height > max_pixels:
            raise Image.DecompressionBombError
        draft(image, frame)
        return _render(image, frame, file)


def open_header(file: IO[bytes]) -> Image.Image:
    """An image whose pixels are not decoded yet."""
    return Image.open(file, formats=_formats())


def draft(image: Image.Image, frame: Frame) -> None:
    """A large JPEG decodes several times faster at a fraction of its size."""
    image.draft(None, (2 * max(frame.size),) * 2)


def _ended(jpeg: bytes) -> IO[bytes] | None:
    """The JPEG with its end marker, if it lacks nothing else.

    Given the marker, the decoder makes up whatever is missing. So the picture is whole only if
    it stays the same when other data is put before the marker.
    """
    start = jpeg.removesuffix(b"\xff")
    with suppress(*_DAMAGE):
        plain, filled = (
            Image.open(io.BytesIO(start + filler + _JPEG_END), formats=["JPEG"]).tobytes()
            for filler in (b"", _JPEG_FILLER)
        )
        if plain == filled:
            return io.BytesIO(start + _JPEG_END)
    return None


@cache
def _formats() -> tuple[str, ...]:
    """Set Pillow up. Its other formats stay closed: some start outside programs."""
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    # Their remarks name no file. Whatever keeps an image from being read is raised.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    for library in ("PIL", "tifffile", "imagecodecs"):
        logging.getLogger(library).addHandler(logging.NullHandler())
    formats = ("JPEG", "PNG", "GIF", "BMP", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000")
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        return formats
    register_heif_opener()
    return (*formats, "HEIF")


def _why_unidentified(source: StrPath | bytes | Image.Image) -> str:
    start = source if isinstance(source, bytes) else b""
    if isinstance(source, str | os.PathLike):
        if not Path(source).is_file():
            return "a pipe or a device, not a file"
        with open_bytes(source) as file:
            start = file.read(64)
    if not start:
        return "the file is empty"
    heif = start[4:11] in _HEIF_BRANDS or _name_of(source).lower().endswith(_HEIF_SUFFIXES)
    if heif and "HEIF" not in _formats():
        return "HEIC needs modekit's extra 'heif': pip install pillow-heif"
    if start.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer in the image's place: run 'git lfs pull'"
    return "not an image in a known format"


def _from_array(array: Pixels) -> Image.Image:
    shaped = array.ndim >= 2 and array.size and array.shape[2:] in ((), (3,), (4,))
    if array.dtype != np.uint8 or not shaped:
        raise InputError(
            "An image array must be uint8, and [height, width], [height, width, 3] (RGB) or "
            f"[height, width, 4]. Got {array.dtype} {list(array.shape)}."
        )
    return Image.fromarray(array)


def _render(image: Image.Image, frame: Frame, file: IO[bytes] | None = None) -> Pixels:
    tiff, image = image.format == "TIFF", _eight_bit(image, frame.pixel_range, file)
    if tiff and _has_fourth_band(image):
        image = image.convert("RGB")
    with suppress(*_DAMAGE):  # cameras write malformed EXIF, and viewers put up with it
        ImageOps.exif_transpose(image, in_place=True)
    profile = image.info.get("icc_profile")
    height, width = frame.size
    resampling = Image.Resampling[frame.interpolation.upper()]
    size, box = _placement(image, frame)
    if image.has_transparency_data and prod(image.size) > _PIXELS_COPIED and image.width > size[0]:
        image, box = _narrowed(image, size[0], box, resampling), (0, box[1], size[0], box[3])
    image = _opaque(image).resize(size, resampling, box)
    image = _srgb(image, profile)
    if image.size != (width, height):
        canvas = Image.new("RGB", (width, height), PADDING)
        canvas.paste(image, ((width - image.width) // 2, (height - image.height) // 2))
        image = canvas
    return np.array(image)


def _has_fourth_band(image: Image.Image) -> bool:
    """Some programs call an infrared band alpha. Real transparency leaves a part fully opaque."""
    if image.mode != "RGBA":
        return False
    counts = np.array(image.getchannel("A").histogram()) / prod(image.size)
    return bool(counts[250:].sum() < 0.01 and counts[1:].sum() > 0.5)


def dropped_content(path: str) -> str | None:
    """What a file has beside the picture that is read, if anything."""
    with suppress(*_DAMAGE, Image.DecompressionBombError), open_bytes(path) as file:
        if dicom.is_dicom(file):
            return f"{count} frames" if (count := dicom.frames_of(file)) > 1 else None
        image = open_header(file)
        if image.format != "MPO" and (count := getattr(image, "n_frames", 1)) > 1:
            return f"{count} frames or pages"
        bands = (
            image.getexif().get(ExifTags.Base.SamplesPerPixel, 1) if image.format == "TIFF" else 1
        )
        if bands > 3 and (image.mode in ("RGB", "RGBX") or _has_fourth_band(image)):
            return f"{bands} bands"
    return None


def _placement(image: Image.Image, frame: Frame) -> tuple[tuple[int, int], _Box]:
    """The width and height to resize to, and the part of the image that is kept."""
    height, width = frame.size
    kept: tuple[float, float] = image.size
    if frame.fit == "pad":
        scale = min(width / image.width, height / image.height)
        width, height = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    elif frame.fit == "crop" and image.width / image.height > width / height:
        kept = (width / height * image.height, image.height)
    elif frame.fit == "crop" and image.width / image.height < width / height:
        kept = (image.width, image.width / (width / height))
    left, top = (image.width - kept[0]) / 2, (image.height - kept[1]) / 2
    return (width, height), (left, top, left + kept[0], top + kept[1])


def _narrowed(
    image: Image.Image, width: int, box: _Box, resampling: Image.Resampling
) -> Image.Image:
    """The horizontal pass of a resize, on opaque bands. Pillow may take the other pass first."""
    narrow = Image.new("RGB", (width, image.height))
    for rows in depth.bands(image.height, image.width):
        band = _opaque(image.crop((0, rows.start, image.width, rows.stop)))
        part = (box[0], 0, box[2], band.height)
        narrow.paste(band.resize((width, band.height), resampling, part), (0, rows.start))
    return narrow


def _eight_bit(
    image: Image.Image, pixel_range: depth.PixelRange | None, file: IO[bytes] | None
) -> Image.Image:
    """Scale deep images, which Pillow's own conversion would clip to white."""
    values = depth.deep_samples(image, file if pixel_range else None)
    if values is None:
        image.load()
        return image
    levels = depth.eight_bit(values, pixel_range)
    if values.ndim == 2 and "transparency" in image.info:
        levels[values == image.info["transparency"]] = 255
    scaled = Image.fromarray(levels)
    scaled.info = {key: value for key, value in image.info.items() if key != "transparency"}
    with suppress(*_DAMAGE):
        scaled.getexif()[_ORIENTATION] = image.getexif()[_ORIENTATION]
    return scaled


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
