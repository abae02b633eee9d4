"""`modekit check` and `modekit make`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from modekit.cli.flags import Given, GroupBy, takes_reading
from modekit.cli.show import Json, print_json, say, table

Data = Annotated[Path, Argument(metavar="DATA", help="A folder of images, or a table.")]

_PROBLEMS_SHOWN = 200


@takes_reading
def check(
    data: Data,
    *,
    reading: Given,
    group_by: GroupBy = None,
    sheet: Annotated[Path | None, Option(metavar="FILE.png", help="Draw a contact sheet.")] = None,
    json: Json = False,
) -> None:
    """Count a data set's images, and list its problems."""
    from modekit import core

    result = core.check(data, group_by=group_by, sheet=sheet, **reading)
    if json:
        return print_json(result)
    say(f"Layout: {result.layout}\n")
    rows = [[name, *(row[name] for row in result.counts.values())] for name in result.classes]
    table(["class", *result.domains], [*rows, ["all", *result.domains.values()]])
    say(f"\nProblems: {len(result.problems) or 'none'}")
    for problem in result.problems[:_PROBLEMS_SHOWN]:
        say(f"  {problem.kind}: {problem.path}: {problem.message}")
    if len(result.problems) > _PROBLEMS_SHOWN:
        say("  ... --json lists them all")


def make(
    name: Annotated[Literal["colored-mnist", "rotated-mnist"], Argument(help="The data set.")],
    mnist: Annotated[
        Path | None, Option(metavar="FOLDER", help="MNIST's idx files. Downloaded if left out.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="[default: its name]")] = None,
    seed: Annotated[int, Option(min=0)] = 0,
    json: Json = False,
) -> None:
    """Make Colored MNIST or Rotated MNIST, as folders of images."""
    from modekit.train import make_mnist

    path = make_mnist(name, out or Path(name), mnist=mnist, seed=seed)
    return print_json({"path": path}) if json else say(f"Wrote {path}")
