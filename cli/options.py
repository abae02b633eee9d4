"""The flags that stand for settings, which `modekit train` and `modekit sweep` share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import BadParameter, Option

from modekit.cli import data

Preset = Annotated[
    str | None,
    Option(metavar="NAME", help="best, or a published recipe such as pacs or domainbed."),
]
Config = Annotated[Path | None, Option(metavar="FILE.toml", help="A file of settings.")]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Any setting: beta=0.5, augment.flip=false."),
]


def _flag(kind: Any, help: str, metavar: str | None = None, *names: str) -> Any:
    return Annotated[kind | None, Option(*names, metavar=metavar, help=help)]


# By the setting's key, whose last part names the flag.
_FLAGS = {
    "sources": _flag(str, "Train on these alone.", "A,B"),
    "backbone": _flag(
        str, "A timm model, clip, dinov2, or convnet for digits. [default: resnet18]", "NAME"
    ),
    "model.pretrained": _flag(bool, "Download weights. [default: yes]"),
    "model.weights": _flag(Path, "The backbone's weights.", "FILE"),
    "size": _flag(str, "[default: 160 on a CPU, 224 on a GPU]", "N|HxW"),
    "fit": _flag(
        Literal["squash", "pad", "crop"], "How an image reaches the size. [default: squash]"
    ),
    "epochs": _flag(int, "[default: about 500 steps on a CPU, 30 on a GPU]"),
    "steps": _flag(int, "The length in steps, in place of epochs."),
    "batch_size": _flag(int, "Over all sources. [default: 32]"),
    "optimizer.lr": _flag(
        float, "The peak learning rate. [default: 0.002 on a CPU, 0.001 on a GPU]"
    ),
    "seed": _flag(int, "The seed, or a sweep's first. [default: 0]"),
    "select_by": _flag(
        Literal["accuracy", "balanced-accuracy", "mean-domain", "worst-domain", "last"],
        "Chooses the checkpoint, on the sources. [default: accuracy]",
    ),
    "swad": _flag(bool, "Keep SWAD's average of the weights.", None, "--swad"),
    "tensorboard": _flag(bool, "Write TensorBoard logs.", None, "--tensorboard"),
    "data.layout": data.Layout,
    "data.lists": data.Lists,
    "data.group_by": data.GroupBy,
    "data.columns": data.Columns,
    "data.encoding": data.Encoding,
    "data.pixel_range": data.PixelRange,
    "device": _flag(str, "[default: auto]", "auto|cpu|cuda|mps"),
    "init": _flag(Path, "Start from its weights, with its method and settings.", "RUN"),
    "teacher": _flag(Path, "A run or an ONNX file, whose answers MODE also learns.", "MODEL"),
}


@dataclass(frozen=True)
class SettingFlags:
    """The flags that were given, by their settings' keys, and each `--set`."""

    flags: dict[str, object]
    assignments: list[str]

    def merged(self) -> dict[str, object]:
        from modekit.train.config.layers import merge

        return merge(self.flags, *map(_assignment, self.assignments))


def _assignment(text: str) -> dict[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise BadParameter(f"'{text}' is not KEY=VALUE.", param_hint="--set")
    return {key: value.strip().strip("\"'")}


def takes_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Show all the flags in place of the command's parameter `settings`, and gather them there."""
    keys = {key.rpartition(".")[2]: key for key in _FLAGS}
    kinds = {name: _FLAGS[key] for name, key in keys.items()} | {"assignments": Assignments}

    @wraps(command)
    def gathering(assignments: list[str] | None, **arguments: object) -> None:
        flags = {key: arguments.pop(name) for name, key in keys.items()}
        given = {key: value for key, value in flags.items() if value is not None}
        command(**arguments, settings=SettingFlags(given, assignments or []))

    parameters = list(signature(command).parameters.values())
    place = [parameter.name for parameter in parameters].index("settings")
    parameters[place : place + 1] = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in kinds.items()
    ]
    gathering.__signature__ = signature(command).replace(parameters=parameters)  # type: ignore[attr-defined]
    gathering.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathering
