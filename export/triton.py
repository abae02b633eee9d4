"""An ONNX file as a model in a repository of NVIDIA's Triton Inference Server."""

import shutil
from pathlib import Path

from modekit.core.card import Card
from modekit.core.errors import InputError
from modekit.core.files import check_output, scratch_folder
from modekit.infer.naming import model_name

_CONFIG = """\
name: "{name}"
backend: "onnxruntime"
max_batch_size: 64
input {{ name: "image" data_type: TYPE_UINT8 dims: [{height}, {width}, 3] }}
output {{
  name: "probabilities" data_type: TYPE_FP32 dims: [{classes}] label_filename: "labels.txt"
}}
dynamic_batching {{ }}
"""
_NOVELTY = """\
output {{ name: "novelty" data_type: TYPE_FP32 dims: [1] }}
parameters {{ key: "unknown_above" value {{ string_value: "{}" }} }}
"""
_MIN_CONFIDENCE = 'parameters {{ key: "min_confidence" value {{ string_value: "{}" }} }}\n'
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
    """The folder appears whole, since Triton may be watching the repository."""
    with scratch_folder(folder.parent) as scratch:
        partial = scratch / folder.name
        (partial / "1").mkdir(parents=True)
        shutil.copyfile(file, partial / "1" / "model.onnx")
        labels = "".join(" ".join(name.splitlines()) + "\n" for name in card.classes)
        for name, text in (("config.pbtxt", _config(folder.name, card)), ("labels.txt", labels)):
            (partial / name).write_bytes(text.encode(errors="backslashreplace"))
        partial.rename(folder)


def _config(name: str, card: Card) -> str:
    height, width = card.size
    config = _CONFIG.format(name=name, height=height, width=width, classes=len(card.classes))
    if card.unknown:
        config += _NOVELTY.format(card.unknown.threshold)
    if card.min_confidence is not None:
        config += _MIN_CONFIDENCE.format(card.min_confidence)
    return config + _ON_CPU if card.precision == "int8" else config
