"""The registry of training methods. A run names its method by the key here."""

from dataclasses import dataclass

from modekit.core.errors import unknown
from modekit.train.engine.method import Method
from modekit.train.methods.erm import ERM
from modekit.train.methods.mode_a import ModeA
from modekit.train.methods.mode_f import ModeF

METHODS: dict[str, type[Method]] = {
    "erm": ERM,
    "mode-f": ModeF,
    "mode-a": ModeA,
}


@dataclass(frozen=True)
class MethodInfo:
    """`options` holds the defaults, and `descriptions` says what each option does."""

    name: str
    paper: str
    options: dict[str, object]
    descriptions: dict[str, str]


def find_method(name: str) -> type[Method]:
    if name.lower() not in METHODS:
        raise unknown("method", name, METHODS)
    return METHODS[name.lower()]


def list_methods() -> list[MethodInfo]:
    """Each training method, with its paper and its options."""
    return [
        MethodInfo(
            name,
            method.paper,
            method.Options().model_dump(),
            {key: field.description or "" for key, field in method.Options.model_fields.items()},
        )
        for name, method in METHODS.items()
    ]
