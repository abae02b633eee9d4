"""One line of `modekit doctor`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """Whether something works here. Where it does not, `detail` gives the cause and the fix."""

    name: str
    works: bool
    detail: str
