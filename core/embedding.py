"""The features that a model's head reads, as an array or as a file for other tools."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from modekit.core.console import Bar, log
from modekit.core.data.dataset import Problem
from modekit.core.data.listing import count_images, list_images
from modekit.core.data.reading import GivenRange, with_range
from modekit.core.errors import InputError
from modekit.core.files import StrPath, replacing
from modekit.core.images import Pixels
from modekit.core.loading import Failure, decode_batches, is_blank
from modekit.core.model import Features, Model, Probabilities, as_model, outputs_of
from modekit.core.outputs import protect
from modekit.core.predicting import Images, load_batches
from modekit.core.predictions import warn_of_blank


@dataclass(frozen=True)
class EmbedResult:
    """The file at `path` has `size` numbers for each of the `images`, and none for `failures`."""

    path: Path
    images: int
    size: int
    failures: list[Failure]


def embed(
    model: Model | StrPath, folder: StrPath, *, out: StrPath, pixel_range: GivenRange = None
) -> EmbedResult:
    """Write the embeddings of a folder's images to a NumPy file, which needs no pickle.

    Args:
        model: A run, or an ONNX file that was exported with `embeddings`.
        folder: It is read to any depth. A file, a pattern and `-` are as for `predict`.
        out: The `.npz` file. It has a row for each image in `paths`, `embeddings` and
            `probabilities`, the latter's `classes`, and the model's identity as `modekit`.
        pixel_range: Black and white in images of more than 8 bits, in place of the model's.

    Returns:
        The file, its shape, and the images that could not be read, which raise nothing.

    Raises:
        InputError: The model gives no embeddings, no image can be read, or `out` is another file.
    """
    if (path := Path(out)).suffix.lower() != ".npz":
        raise InputError(f"--out {path}: the name must end in .npz.")
    protect(path, "file of embeddings")
    arguments, problems = [os.fspath(folder)], list[Problem]()
    total, model = count_images(arguments), with_range(as_model(model), pixel_range)
    card, paths, blank, failures, parts = model.card, [], list[str](), list[Failure](), []
    with Bar("Embedding", total) as bar:
        for batch in decode_batches(list_images(arguments, problems), card.frame):
            parts.append(_outputs(model, batch.images))
            read = [each for each, ok in zip(batch.paths, batch.readable, strict=True) if ok]
            blank += (name for name, each in zip(read, batch.images, strict=True) if is_blank(each))
            paths += read
            failures += batch.failures.values()
            bar.advance(len(batch.paths))
    failures += (Failure(each.path, each.message) for each in problems if each.kind == "unreadable")
    for failure in failures:
        log.warning("unreadable: %s: %s", failure.path, failure.message)
    if not paths:
        raise InputError(f"No image of {folder} could be read.")
    warn_of_blank(blank, card.frame)
    embeddings, probabilities = map(np.concatenate, zip(*parts, strict=True))
    with replacing(path) as partial, partial.open("wb") as file:
        np.savez(
            file,
            modekit=card.identity,  # first, as `protect` knows the file by it
            paths=paths,
            embeddings=embeddings,
            probabilities=probabilities,
            classes=card.classes,
        )
    return EmbedResult(path, len(paths), embeddings.shape[1], failures)


def embed_images(model: Model, images: Images) -> Features:
    batches = load_batches(images, model.card.frame, "Embedding")
    parts = [_outputs(model, pixels)[0] for _, pixels in batches]
    return np.concatenate(parts) if parts else np.empty((0, 0), np.float32)


def _outputs(model: Model, images: Pixels) -> tuple[Features, Probabilities]:
    if (outputs := outputs_of(model, images)).features is None:
        raise InputError(
            "This ONNX file has no embeddings. Take the run that it came from, or export that "
            "with --embeddings."
        )
    return outputs.features, outputs.probabilities
