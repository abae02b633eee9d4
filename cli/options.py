"""The flags that `modekit train` and `modekit sweep` share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import BadParameter, Option

Sources = Annotated[str | None, Option(metavar="A,B", help="Train on these alone.")]
Backbone = Annotated[
    str | None,
    Option(metavar="NAME", help="A timm model, or convnet for digits. [default: resnet18]"),
]
Pretrained = Annotated[bool | None, Option(help="Download weights. [default: yes]")]
Weights = Annotated[Path | None, Option(metavar="FILE", help="The backbone's weights.")]
Size = Annotated[str | None, Option(metavar="N|HxW", help="[default: 96 on a CPU, 224 on a GPU]")]
Fit = Annotated[
    Literal["squash", "pad", "crop"] | None,
    Option(help="How an image reaches the size. [default: squash]"),
]
Epochs = Annotated[int | None, Option(help="[default: about 500 steps on a CPU, 30 on a GPU]")]
Steps = Annotated[int | None, Option(help="The length in steps, in place of epochs.")]
BatchSize = Annotated[int | None, Option(help="Over all sources. [default: 32]")]
Rate = Annotated[float | None, Option(help="The peak learning rate. [default: 0.001]")]
SelectBy = Annotated[
    Literal["accuracy", "balanced-accuracy", "mean-domain", "worst-domain", "last"] | None,
    Option(help="Chooses the checkpoint, on the sources. [default: accuracy]"),
]
Swad = Annotated[bool | None, Option("--swad", help="Keep SWAD's average of the weights.")]
TensorBoard = Annotated[bool | None, Option("--tensorboard", help="Write TensorBoard logs.")]
Preset = Annotated[
    str | None,
    Option(metavar="NAME", help="best, or a published recipe such as pacs or domainbed."),
]
Config = Annotated[Path | None, Option(metavar="FILE.toml", help="A file of settings.")]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Any setting: beta=0.5, augment.flip=false."),
]
Device = Annotated[str | None, Option(metavar="auto|cpu|cuda", help="[default: auto]")]
Init = Annotated[Path | None, Option(metavar="RUN", help="Start from its weights.")]

_KEYS = {
    **{name: f"data.{name}" for name in ("layout", "lists", "group_by")},
    **{name: f"model.{name}" for name in ("pretrained", "weights")},
    **{name: name for name in ("sources", "backbone", "size", "fit", "epochs", "steps", "lr")},
    **{name: name for name in ("batch_size", "seed", "select_by", "swad", "tensorboard")},
    **{name: name for name in ("device", "init")},
}


def settings_from(arguments: Mapping[str, Any]) -> dict[str, object]:
    """Of a command's arguments, the flags that were given and then `--set`, as settings."""
    settings = {key: arguments[name] for name, key in _KEYS.items() if arguments[name] is not None}
    for assignment in arguments["assignments"] or []:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise BadParameter(f"'{assignment}' is not KEY=VALUE.", param_hint="--set")
        if key.strip() in ("epochs", "steps"):  # it replaces a flag of either kind
            settings = {k: v for k, v in settings.items() if k not in ("epochs", "steps")}
        settings[key] = value.strip().strip("\"'")
    return settings
