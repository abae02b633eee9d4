"""`modekit train`, `modekit explore` and `modekit methods`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, BadParameter, Option

from modekit.cli import options
from modekit.cli.by_class import name_missed, show_classes
from modekit.cli.show import Json, between, percent, print_json, say, scored, table

if TYPE_CHECKING:
    from modekit.train import AutoResult, TrainResult

RunFolder = Annotated[
    Path | None, Argument(metavar="[RUN]", help="A run. [default: the last finished here]")
]
OwnMethod = Annotated[
    str | None, Option(metavar="FILE.py:Class", help="Your own method, if the run needs its code.")
]
MovedData = Annotated[
    Path | None, Option("--data", metavar="DATA", help="The run's data set, if it has moved.")
]


@options.takes_settings
def train(
    data: Annotated[
        Path | None, Argument(metavar="DATA", help="A folder of images, or a table.")
    ] = None,
    target: Annotated[
        str | None, Option(metavar="DOMAIN", help="Held out, and scored once at the end.")
    ] = None,
    method: Annotated[
        str | None,
        Option(metavar="NAME", help="See 'modekit methods'; or FILE.py:Class. [default: mode-x]"),
    ] = None,
    out: Annotated[Path | None, Option(metavar="RUN", help="[default: under runs/]")] = None,
    *,
    auto: Annotated[
        bool, Option("--auto", help="Try heads on CLIP and DINOv2, and MODE; keep the best.")
    ] = False,
    budget: Annotated[
        float | None, Option(metavar="MINUTES", help="The time that --auto may take.")
    ] = None,
    candidate: Annotated[
        list[Path] | None,
        Option(metavar="FILE.toml", help="The settings of another candidate for --auto."),
    ] = None,
    add: Annotated[
        list[Path] | None,
        Option(metavar="FOLDER|FILE", help="Labelled images to learn beside --init's own data."),
    ] = None,
    settings: options.SettingFlags,
    preset: options.Preset = None,
    config: options.Config = None,
    resume: Annotated[bool, Option("--resume", help="Resume a run that stopped.")] = False,
    json: Json = False,
) -> None:
    """Train a classifier on labelled domains."""
    from modekit import train as training
    from modekit.train.auto.search import is_search
    from modekit.train.hardware import distributed
    from modekit.train.hardware.cpu import keep_freed_memory

    keep_freed_memory()
    given = settings.merged()
    if auto or (resume and out and is_search(out)):
        if data is None or add:
            raise BadParameter("It needs DATA, and takes no --add.", param_hint="--auto")
        found = training.train_auto(
            data,
            target=target,
            out=out,
            budget=budget,
            candidates=candidate or (),
            preset=preset,
            config=config,
            settings={"method": method, **given} if method else given,
            resume=resume,
        )
        return print_json(found) if json else _show_choice(found)
    if budget is not None or candidate:
        raise BadParameter(
            "It needs --auto.", param_hint="--candidate" if candidate else "--budget"
        )
    result = training.train(
        data,
        target=target,
        method=method,
        out=out,
        add=add or None,
        preset=preset,
        config=config,
        settings=given,
        resume=resume,
    )
    if distributed.is_main_process():
        print_json(result) if json else _show(result)
        if not (json or method or config or given.keys() & {"method", "init"}):
            say("For the most accurate model that this data allows, add --auto.")


def _show_choice(result: "AutoResult") -> None:
    from modekit.train.auto.candidates import POOR

    alone = result.held_out_accuracy is None
    rows = [
        [
            f"{'*' if each.chosen else ' '} {each.name}",
            percent(each.validation_accuracy if alone else each.held_out_accuracy),
            "-" if each.bytes is None else f"{each.bytes / 1e6:.1f} MB",
            "-" if each.images_per_second is None else f"{each.images_per_second:,.1f}",
        ]
        for each in result.candidates
    ]
    table(["  candidate", "balanced validation" if alone else "held out", "size", "images/s"], rows)
    for each in result.candidates:
        if each.parts:
            say(f"{each.name} joins {' and '.join(each.parts)}.")
        if each.chosen:
            say(f"Chose {each.name}, as {result.reason}.")
        elif each.note:
            say(f"{each.name} was {each.note}.")
    [scores] = (each.held_out for each in result.candidates if each.chosen)
    if scores:
        table(
            ["held-out source", "balanced accuracy"], [[n, percent(a)] for n, a in scores.items()]
        )
    _show(result)
    remedy = "label 50 images there with 'modekit label', and learn them with 'modekit adapt'."
    if alone:
        say(f"\nNo source could be held out, so nothing is known of a new site: {remedy}")
    elif scores and min(scores.values()) < POOR:
        worst = min(scores, key=scores.__getitem__)
        say(
            f"\nEven the best model scored {percent(scores[worst])} on {worst} when it was held "
            f"out. Expect no better at a new site: {remedy}"
        )


def _show(result: "TrainResult") -> None:
    say(f"Run: {result.run}")
    first = result.averaged_from_step
    kept = f"the mean of steps {first} to" if first else "step"
    if result.steps > 1:
        pace = f"{result.seconds_per_step:.3g} s a step"
        say(f"Kept {kept} {result.kept_step} of {result.steps}, at {pace}")
    if result.held_out_accuracy is not None:
        say(f"Balanced accuracy on held-out sources: {percent(result.held_out_accuracy)}")
    say(f"\nValidation accuracy: {scored(result.validation_accuracy, result.validation_interval)}")
    if len(result.per_domain) > 1:
        intervals = result.per_domain_interval
        rows = [[n, percent(a), between(intervals.get(n))] for n, a in result.per_domain.items()]
        table(["source", "accuracy", "95% interval"], rows)
    if result.per_class:
        show_classes(result.per_class)
    say("The validation images are of the sources, so they tell nothing of a new site.")
    if result.target_accuracy is not None:
        say(f"\nTarget accuracy: {scored(result.target_accuracy, result.target_interval)}")
    if result.target_balanced_accuracy is not None:
        say(f"Its balanced accuracy: {percent(result.target_balanced_accuracy)}")
    if result.target_per_class:
        show_classes(result.target_per_class)
    name_missed(result.per_class, "in validation")
    name_missed(result.target_per_class, "at the target")


def explore(
    run: RunFolder = None,
    out: Annotated[
        Path | None, Option(metavar="FILE.png", help="[default: explore.png in the run]")
    ] = None,
    images: Annotated[int, Option(help="The images to show, one in each row.")] = 6,
    search: Annotated[
        Literal["fast", "exact", "random"] | None, Option(help="[default: the run's own]")
    ] = None,
    data: MovedData = None,
    method: OwnMethod = None,
    seed: Annotated[int, Option(min=0)] = 0,
    json: Json = False,
) -> None:
    """Draw images along MODE's search, with alpha and the loss."""
    from modekit import train as training

    model = training.load_run(run, method=method)
    result = training.explore(model, out=out, images=images, search=search, data=data, seed=seed)
    if json:
        return print_json(result)
    say(f"Mean loss: {result.clean_loss:.3f} clean, {result.explored_loss:.3f} explored")
    say(f"Wrote {result.path}")


def methods(
    name: Annotated[
        str | None, Argument(metavar="[METHOD]", help="Show this one's options.")
    ] = None,
    json: Json = False,
) -> None:
    """List the training methods by family, or one method's options."""
    from modekit.core.errors import unknown
    from modekit.train import list_methods

    every = list_methods()
    found = [method for method in every if name is None or method.name == name.lower()]
    if not found:
        raise unknown("method", str(name), [method.name for method in every])
    if json:
        return print_json({"methods": found})
    if name is None:
        for family in dict.fromkeys(method.family for method in found):
            say(family)
            for method in (method for method in found if method.family == family):
                say(f"  {method.name:<10} {method.paper}")
        return say("\nFor a method's options: modekit methods METHOD")
    [method] = found
    say(f"{method.name}: {method.paper}")
    rows = [
        [key, _value(value), method.descriptions.get(key, "a general setting")]
        for key, value in (method.options | method.settings).items()
    ]
    if rows:
        table(["option", "default", ""], rows, left=3)


def _value(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(value) or "none"
    return f"{value:.4g}" if isinstance(value, float) else str(value).lower()
