"""One line of `modekit doctor`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """Whether something works here. Where it does not, `detail` gives the cause and the fix.

    It is `broken` if it fails although its hardware and its packages are there.
    """

    name: str
    works: bool
    detail: str
    broken: bool = False
