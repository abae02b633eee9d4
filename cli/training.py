"""`modekit train`, `modekit explore` and `modekit methods`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, BadParameter, Option

from modekit.cli.data import Data, GroupBy, Layout, Lists
from modekit.cli.show import Json, percent, print_json, say, table

if TYPE_CHECKING:
    from modekit.train import TrainResult

RunFolder = Annotated[
    Path | None, Argument(metavar="[RUN]", help="A run. [default: the newest under runs/]")
]
MovedData = Annotated[
    Path | None, Option("--data", metavar="DATA", help="The run's data set, if it has moved.")
]


def train(
    data: Data,
    target: Annotated[
        str | None, Option(metavar="DOMAIN", help="Held out, and scored once at the end.")
    ] = None,
    sources: Annotated[str | None, Option(metavar="A,B", help="Train on these alone.")] = None,
    method: Annotated[
        str | None, Option(metavar="NAME", help="See 'modekit methods'. [default: mode-f]")
    ] = None,
    out: Annotated[Path | None, Option(metavar="RUN", help="[default: under runs/]")] = None,
    backbone: Annotated[
        str | None,
        Option(metavar="NAME", help="A timm model, convnet or alexnet. [default: resnet18]"),
    ] = None,
    pretrained: Annotated[bool | None, Option(help="Download weights. [default: yes]")] = None,
    weights: Annotated[Path | None, Option(metavar="FILE", help="The backbone's weights.")] = None,
    size: Annotated[
        str | None, Option(metavar="N|HxW", help="[default: 96 on a CPU, 224 on a GPU]")
    ] = None,
    fit: Annotated[
        Literal["squash", "pad", "crop"] | None,
        Option(help="How an image reaches the size. [default: squash]"),
    ] = None,
    epochs: Annotated[
        int | None, Option(help="[default: about 500 steps on a CPU, 30 on a GPU]")
    ] = None,
    steps: Annotated[int | None, Option(help="The length in steps, in place of epochs.")] = None,
    batch_size: Annotated[int | None, Option(help="Over all sources. [default: 32]")] = None,
    lr: Annotated[float | None, Option(help="The peak learning rate. [default: 0.001]")] = None,
    seed: Annotated[int | None, Option(help="[default: 0]")] = None,
    select_by: Annotated[
        Literal["accuracy", "balanced-accuracy", "worst-domain", "last"] | None,
        Option(help="Chooses the checkpoint, on the sources. [default: accuracy]"),
    ] = None,
    layout: Layout = None,
    lists: Lists = None,
    group_by: GroupBy = None,
    preset: Annotated[
        str | None, Option(metavar="NAME", help="A published recipe, such as pacs.")
    ] = None,
    config: Annotated[Path | None, Option(metavar="FILE.toml", help="A file of settings.")] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Any setting: beta=0.5, augment.flip=false."),
    ] = None,
    device: Annotated[str | None, Option(metavar="auto|cpu|cuda", help="[default: auto]")] = None,
    init: Annotated[Path | None, Option(metavar="RUN", help="Start from its weights.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with a run that stopped.")] = False,
    json: Json = False,
) -> None:
    """Train a classifier on labelled domains."""
    flags = {"data.layout": layout, "data.lists": lists, "data.group_by": group_by}
    flags |= {"model.pretrained": pretrained, "model.weights": weights}  # type: ignore[dict-item]
    settings: dict[str, object] = {key: value for key, value in flags.items() if value is not None}
    for assignment in assignments or []:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise BadParameter(f"'{assignment}' is not KEY=VALUE.", param_hint="--set")
        settings[key] = value.strip().strip("\"'")

    from modekit import train as training

    result = training.train(
        data,
        target=target,
        sources=sources,
        method=method,
        out=out,
        backbone=backbone,
        size=size,
        fit=fit,
        epochs=epochs,
        steps=steps,
        batch_size=batch_size,
        lr=lr,
        seed=seed,
        select_by=select_by,
        device=device,
        init=init,
        preset=preset,
        config=config,
        settings=settings,
        resume=resume,
    )
    return print_json(result) if json else _show(result)


def _show(result: "TrainResult") -> None:
    say(f"Run: {result.run}")
    say(
        f"Kept step {result.kept_step} of {result.steps}, at {result.seconds_per_step:.3g} s a step"
    )
    say(f"Validation accuracy: {percent(result.validation_accuracy)}")
    if result.target_accuracy is not None:
        say(f"Target accuracy: {percent(result.target_accuracy)}")


def explore(
    run: RunFolder = None,
    out: Annotated[
        Path | None, Option(metavar="FILE.png", help="[default: explore.png in the run]")
    ] = None,
    images: Annotated[int, Option(help="Rows of the sheet.")] = 6,
    search: Annotated[
        Literal["fast", "exact", "random"] | None, Option(help="[default: the run's own]")
    ] = None,
    data: MovedData = None,
    seed: Annotated[int, Option(min=0)] = 0,
    json: Json = False,
) -> None:
    """Draw images along MODE's search, with alpha and the loss."""
    from modekit import train as training

    result = training.explore(run, out=out, images=images, search=search, data=data, seed=seed)
    if json:
        return print_json(result)
    say(f"Mean loss: {result.clean_loss:.3f} clean, {result.explored_loss:.3f} explored")
    say(f"Wrote {result.path}")


def methods(json: Json = False) -> None:
    """List the training methods, with their papers and options."""
    from modekit.train import list_methods

    if json:
        return print_json({"methods": list_methods()})
    for method in list_methods():
        say(f"{method.name}: {method.paper}")
        rows = [
            [f"  {key}", str(value).lower(), method.descriptions[key]]
            for key, value in method.options.items()
        ]
        if rows:
            table(["  option", "default", ""], rows, left=3)
        say()
