"""The flags that stand for settings, which `modekit train` and `modekit sweep` share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import BadParameter, Option

from modekit.cli.flags import READING, Command, Given, GroupBy, expanding, flag

Preset = Annotated[
    str | None,
    Option(metavar="NAME", help="best, or a published recipe such as pacs or domainbed."),
]
Config = Annotated[Path | None, Option(metavar="FILE.toml", help="A file of settings.")]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Any setting: beta=0.5, augment.flip=false."),
]


# By the setting's key, whose last part names the flag.
_FLAGS = {
    "sources": flag(str, "Train on these alone.", "A,B"),
    "backbone": flag(
        str,
        "A timm model, clip, dinov2 or convnet. [default: dinov2; ResNet-18 for rivals]",
        "NAME",
    ),
    "model.pretrained": flag(bool, "Download weights. [default: yes]"),
    "model.weights": flag(Path, "The backbone's weights.", "FILE"),
    "size": flag(str, "[default: 112 on a CPU, 224 on a GPU]", "N|HxW"),
    "fit": flag(Literal["squash", "pad", "crop"], "How images are resized. [default: squash]"),
    "epochs": flag(int, "[default: 200 to 300 steps on a CPU, 30 on a GPU]"),
    "steps": flag(int, "The length in steps, in place of epochs."),
    "batch_size": flag(int, "Over all sources. [default: 32]"),
    "optimizer.lr": flag(float, "The peak learning rate. [default: 0.0003; 0.001 from scratch]"),
    "seed": flag(int, "The seed, or a sweep's first. [default: 0]"),
    "select_by": flag(
        Literal["accuracy", "balanced-accuracy", "mean-domain", "worst-domain", "last", "average"],
        "Chooses the checkpoint, on the sources. [default: average for dinov2]",
    ),
    "swad": flag(bool, "Keep SWAD's average of the weights.", None, "--swad"),
    "tensorboard": flag(bool, "Write TensorBoard logs.", None, "--tensorboard"),
    **{f"data.{name}": kind for name, kind in READING.items()},
    "data.group_by": GroupBy,
    "device": flag(str, "[default: auto]", "auto|cpu|cuda|mps"),
    "init": flag(Path, "Start from its weights, with its method and settings.", "RUN"),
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


def takes_settings(command: Command) -> Command:
    keys = {key.rpartition(".")[2]: key for key in _FLAGS}
    kinds = {name: _FLAGS[key] for name, key in keys.items()} | {"assignments": Assignments}

    def gather(given: Given) -> SettingFlags:
        assignments = given.pop("assignments", [])
        return SettingFlags({keys[name]: value for name, value in given.items()}, assignments)

    return expanding(command, "settings", kinds, gather)
