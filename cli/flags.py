"""Flags that several commands share, and that each gets from one definition."""

from collections.abc import Callable, Mapping
from functools import wraps
from inspect import Parameter, signature
from typing import Annotated, Any, Literal

from typer import Option

Command = Callable[..., None]
Given = dict[str, Any]


def flag(kind: Any, help: str, metavar: str | None = None, *names: str) -> Any:
    return Annotated[kind | None, Option(*names, metavar=metavar, help=help)]


PixelRange = Annotated[
    str | None,
    Option(metavar="LOW,HIGH", help="Black and white in images of more than 8 bits: 0,4095."),
]
GroupBy = Annotated[
    str | None,
    Option(metavar="PATTERN|none", help="Paths with the same match of this regex share a split."),
]
READING = {
    "layout": flag(
        Literal["auto", "domains", "classes"], "What the top folders are, where that is ambiguous."
    ),
    "lists": flag(str, "Which official split lists to follow.", "FOLDER|none"),
    "columns": flag(
        str, "A table's columns: path=scan,label=finding,domain=ward.", "ROLE=NAME,..."
    ),
    "classes": flag(str, "Maps labels to classes: 0=sound,1=cracked,-1=.", "VALUE=CLASS,..."),
    "encoding": flag(str, "Of tables and lists, such as cp1252. [default: utf-8]", "NAME"),
    "pixel_range": PixelRange,
}


def expanding(
    command: Command, name: str, flags: Mapping[str, Any], gather: Callable[[Given], object]
) -> Command:
    """Show `flags` in place of the parameter `name`, which gets what is gathered of those given."""

    @wraps(command)
    def gathering(**arguments: object) -> None:
        given = {key: value for key in flags if (value := arguments.pop(key)) is not None}
        command(**arguments, **{name: gather(given)})

    parameters = list(signature(command).parameters.values())
    place = [parameter.name for parameter in parameters].index(name)
    parameters[place : place + 1] = [
        Parameter(key, Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for key, kind in flags.items()
    ]
    gathering.__signature__ = signature(command).replace(parameters=parameters)  # type: ignore[attr-defined]
    gathering.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathering


def takes_reading(command: Command) -> Command:
    return expanding(command, "reading", READING, dict)
