"""An ONNX file as a model in a repository of NVIDIA's Triton Inference Server."""

import shutil
from pathlib import Path

from modekit.core.card import Card
from modekit.core.console import log
from modekit.core.errors import InputError
from modekit.core.files import check_output, scratch_folder
from modekit.infer.naming import model_name

_CONFIG = """\
name: "{name}"
backend: "onnxruntime"
max_batch_size: 64
input {{ name: "image" data_type: TYPE_UINT8 format: FORMAT_NHWC dims: [{height}, {width}, 3] }}
output {{
  name: "probabilities" data_type: TYPE_FP32 dims: [{classes}] label_filename: "labels.txt"
}}
dynamic_batching {{ }}
"""
_NOVELTY = """\
output {{ name: "novelty" data_type: TYPE_FP32 dims: [1] }}
parameters {{ key: "unknown_above" value {{ string_value: "{}" }} }}
"""
_EMBEDDINGS = 'output {{ name: "embeddings" data_type: TYPE_FP32 dims: [{}] }}\n'
_PARAMETER = 'parameters {{ key: "{}" value {{ string_value: "{}" }} }}\n'
_ON_CPU = "instance_group { kind: KIND_CPU }\n"


def place_in(repository: Path, file: Path) -> Path:
    """The model's folder, which must be new: an old one may hold a config that somebody tuned."""
    folder = repository / model_name(file)
    if folder.exists():
        raise InputError(
            f"{folder} exists. Delete it, give another --triton folder, or name the model "
            "otherwise with --out NAME.onnx."
        )
    check_output(folder)
    return folder


def write_model(folder: Path, file: Path, card: Card) -> None:
    """Triton may be watching, and takes every folder in the repository for a model.

    So the folder is made outside and moved in whole. Where the repository is a volume of its own,
    it is filled in place.
    """
    if card.operating_point:
        log.warning(
            "Triton returns the probabilities alone. Its clients must apply the operating point, "
            "which the config has among its parameters"
        )
    try:
        with scratch_folder(folder.parent.resolve().parent) as scratch:
            _fill(scratch / folder.name, file, card)
            (scratch / folder.name).rename(folder)
    except OSError:
        _fill(folder, file, card)


def _fill(folder: Path, file: Path, card: Card) -> None:
    """The version comes last, and whole. Triton passes over a folder that is not a number."""
    folder.mkdir()
    try:
        labels = "".join(" ".join(name.splitlines()) + "\n" for name in card.classes)
        for name, text in (("config.pbtxt", _config(folder.name, card)), ("labels.txt", labels)):
            (folder / name).write_bytes(text.encode(errors="backslashreplace"))
        (version := folder / "partial").mkdir()
        shutil.copyfile(file, version / "model.onnx")
        version.rename(folder / "1")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _config(name: str, card: Card) -> str:
    height, width = card.size
    config = _CONFIG.format(name=name, height=height, width=width, classes=len(card.classes))
    if card.unknown:
        config += _NOVELTY.format(card.unknown.threshold)
    if card.min_confidence is not None:
        config += _PARAMETER.format("min_confidence", card.min_confidence)
    if point := card.operating_point:
        config += _PARAMETER.format("operating_point_class", card.classes.index(point.label))
        config += _PARAMETER.format("operating_point_threshold", point.threshold)
    if card.embedding_size:
        config += _EMBEDDINGS.format(card.embedding_size)
    return config + _ON_CPU if card.precision == "int8" else config
