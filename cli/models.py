"""Opening what a command was given as a model: a run, or an ONNX file, which needs no torch."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

if TYPE_CHECKING:
    from modekit.core import Model

DeviceName = Literal["auto", "cpu", "cuda", "tensorrt"]
Device = Annotated[DeviceName, Option(help="Where the model runs.")]
AnyModel = Annotated[
    Path | None, Argument(metavar="[RUN|MODEL.onnx]", help="[default: the last run finished here]")
]
Target = Annotated[
    str | None, Option(metavar="DOMAIN|FOLDER", help="The site. [default: the run's target]")
]


def open_model(path: Path | None, device: DeviceName) -> "Model":
    from modekit.core.model import as_model

    return as_model(path, device)
