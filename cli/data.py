"""`modekit check` and `modekit make`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from modekit.cli.show import Json, print_json, say, table

Data = Annotated[Path, Argument(metavar="DATA", help="A folder of images, or a table.")]
Layout = Annotated[
    Literal["auto", "domains", "classes"] | None,
    Option(help="What the top folders are, where that is ambiguous."),
]
Lists = Annotated[
    str | None, Option(metavar="FOLDER|none", help="Which official split lists to follow.")
]
GroupBy = Annotated[
    str | None,
    Option(metavar="PATTERN", help="Paths with the same match of this regex stay on one side."),
]

Columns = Annotated[
    str | None,
    Option(metavar="ROLE=NAME,...", help="A table's columns: path=scan,label=finding,domain=ward."),
]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="Of tables and lists, such as cp1252. [default: utf-8]")
]
PixelRange = Annotated[
    str | None,
    Option(metavar="LOW,HIGH", help="Black and white in images of more than 8 bits: 0,4095."),
]

_PROBLEMS_SHOWN = 200


def check(
    data: Data,
    layout: Layout = None,
    lists: Lists = None,
    group_by: GroupBy = None,
    columns: Columns = None,
    encoding: Encoding = None,
    pixel_range: PixelRange = None,
    sheet: Annotated[Path | None, Option(metavar="FILE.png", help="Draw a contact sheet.")] = None,
    json: Json = False,
) -> None:
    """Count a data set's images, and list its problems."""
    from modekit import core

    result = core.check(
        data,
        layout=layout or "auto",
        lists=lists,
        group_by=group_by,
        columns=columns,
        encoding=encoding,
        pixel_range=pixel_range,
        sheet=sheet,
    )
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
