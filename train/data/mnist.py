"""Colored MNIST (Arjovsky et al., 2019) and Rotated MNIST (Ghifary et al., 2015), as folders."""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image
from torchvision.datasets import MNIST

from modekit.core.console import Bar
from modekit.core.errors import InputError, unknown
from modekit.core.files import StrPath, cache_home, check_output, require_empty, scratch_folder
from modekit.core.images import Pixels
from modekit.core.scores import Integers

Example = tuple[str, int, Image.Image]  # domain, label, picture

_LABEL_NOISE = 0.25
_COLOUR_NOISE = {"+90": 0.1, "+80": 0.2, "+10": 0.9}  # named by how often colour gives the label
_ANGLES = (0, 15, 30, 45, 60, 75)


def make_mnist(
    name: Literal["colored-mnist", "rotated-mnist"],
    out: StrPath,
    *,
    mnist: StrPath | None = None,
    seed: int = 0,
) -> Path:
    """Write Colored MNIST or Rotated MNIST as `<domain>/<class>/` folders.

    Args:
        name: The data set.
        out: A new or empty folder.
        mnist: A folder with MNIST's four idx files. Without it they are downloaded.
        seed: Decides which domain an image goes to, and the noise.

    Returns:
        The absolute path of `out`.

    Raises:
        InputError: `out` is taken, or the idx files cannot be read or downloaded.
    """
    makers = {"colored-mnist": _colored, "rotated-mnist": _rotated}
    if name not in makers:
        raise unknown("data set", name, makers)
    out = Path(out).absolute()
    require_empty(out)
    check_output(out.with_name(f".{out.name}"))
    folder = _download() if mnist is None else Path(mnist)
    images, digits = (
        np.concatenate([_read_idx(folder, f"{part}-{kind}") for part in ("train", "t10k")])
        for kind in ("images", "labels")
    )
    if len(images) != len(digits):
        raise InputError(f"{folder} has {len(images)} images, but {len(digits)} labels.")
    generator = np.random.default_rng(seed)
    order = generator.permutation(len(images))
    examples = makers[name](images[order], digits[order].astype(np.int64), generator)
    with scratch_folder(out.parent) as scratch:
        with Bar(f"Writing {name}", len(images)) as bar:
            for number, (domain, label, picture) in zip(order, examples, strict=True):
                place = Path(scratch, name, domain, str(label))
                place.mkdir(parents=True, exist_ok=True)
                picture.save(place / f"{number:05}.png")
                bar.advance()
        Path(scratch, name).replace(out)
    return out


def _colored(images: Pixels, digits: Integers, generator: np.random.Generator) -> Iterator[Example]:
    domains = list(_COLOUR_NOISE.items())
    for number, (image, digit) in enumerate(zip(images, digits, strict=True)):
        domain, noise = domains[number % len(domains)]
        label = int((digit < 5) ^ (generator.random() < _LABEL_NOISE))
        pixels = np.zeros((*image.shape, 3), np.uint8)
        pixels[..., label ^ int(generator.random() < noise)] = image
        yield domain, label, Image.fromarray(pixels)


def _rotated(images: Pixels, digits: Integers, generator: np.random.Generator) -> Iterator[Example]:
    for number, (image, digit) in enumerate(zip(images, digits, strict=True)):
        angle = _ANGLES[number % len(_ANGLES)]
        yield (
            str(angle),
            int(digit),
            Image.fromarray(image).rotate(angle, Image.Resampling.BILINEAR),
        )


def _download() -> Path:
    try:
        return Path(MNIST(cache_home(), download=True).raw_folder)
    except RuntimeError as error:
        raise InputError(
            "MNIST could not be downloaded. Name a folder with its four idx files: --mnist FOLDER."
        ) from error


def _read_idx(folder: Path, stem: str) -> Pixels:
    found = sorted(path for path in folder.rglob(f"{stem}?idx?-ubyte*") if path.is_file())
    if not found:
        raise InputError(f"{folder} has no file {stem}-idx*-ubyte, with or without .gz.")
    try:
        raw = found[0].read_bytes()
        raw = gzip.decompress(raw) if found[0].suffix == ".gz" else raw
        shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
        return np.frombuffer(raw, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise InputError(f"{found[0]} is not a whole idx file: {error}.") from error
