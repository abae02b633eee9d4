"""Opening what a command was given as a model: a run, or an ONNX file, which needs no torch."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, BadParameter, Option

if TYPE_CHECKING:
    from modekit.core import Model
    from modekit.core.data.site import Site

DeviceName = Literal["auto", "cpu", "cuda", "tensorrt"]
Device = Annotated[DeviceName, Option(help="Where the model runs.")]
AnyModel = Annotated[
    Path | None, Argument(metavar="[RUN|MODEL.onnx]", help="[default: the newest run]")
]
Target = Annotated[
    str | None, Option(metavar="DOMAIN|FOLDER", help="The site. [default: the run's target]")
]


def is_onnx(model: Path | None) -> bool:
    return model is not None and (model.is_file() or model.suffix.lower() == ".onnx")


def open_model(path: Path | None, device: DeviceName) -> "Model":
    if path and is_onnx(path):
        from modekit.infer import Predictor

        return Predictor(path, device=device)
    from modekit.train import load_run

    return load_run(path, device=device)


def open_target(model: "Model", target: str | None, seed: int, data: Path | None) -> "Site":
    from modekit.core.data.site import open_site

    if hasattr(model, "run"):
        from modekit.train import TrainedModel
        from modekit.train.runs.site import find_site

        assert isinstance(model, TrainedModel)
        return find_site(model, target, seed, data)
    if target is None:
        raise BadParameter("an ONNX file needs a folder of images.", param_hint="--target")
    return open_site(target, model.card.classes, seed)
