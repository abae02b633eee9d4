"""The options with which every command reads a model's images and their tables."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, TypedDict, TypeVar

from modekit.core.data.index import Layout
from modekit.core.depth import parse_range
from modekit.core.errors import unknown
from modekit.core.model import Model

M = TypeVar("M", bound=Model)
GivenRange = str | Sequence[float] | None


class Reading(TypedDict, total=False):
    """As for `check`. A `pixel_range` takes the place of the model's own."""

    layout: Layout
    lists: str | None
    columns: str | Mapping[str, str] | None
    classes: str | Mapping[str, str] | None
    encoding: str | None
    pixel_range: GivenRange


def index_options(reading: Mapping[str, Any]) -> dict[str, Any]:
    for name in reading.keys() - Reading.__annotations__.keys():
        raise unknown("option", name, Reading.__annotations__)
    return {key: v for key, v in reading.items() if key != "pixel_range" and v is not None}


def flags_of(reading: Mapping[str, Any]) -> list[str]:
    """The same, for a command line."""

    def text(value: object) -> str:
        if isinstance(value, Mapping):
            return ",".join(f"{key}={each}" for key, each in value.items())
        return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)

    return [f"--{key.replace('_', '-')}={text(v)}" for key, v in reading.items() if v is not None]


def with_range(model: M, given: GivenRange) -> M:
    """The same model, which reads images of more than 8 bits with this black and white."""
    if given is None:
        return model
    card = model.card.with_rules(pixel_range=parse_range(given))
    object.__setattr__(changed := copy(model), "card", card)
    return changed
