"""What a server takes on. Anything beyond it is refused at once."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from starlette.exceptions import HTTPException

from modekit.core.errors import InputError

_UPLOADS, _LEAST_UPLOAD_BYTES = 3, 96_000_000
_LEAST_WORK_BYTES = 400_000_000


@dataclass(frozen=True)
class Limits:
    """What keeps a server's memory and waiting time bounded.

    Attributes:
        max_megabytes: Of one request's body.
        max_megapixels: Of one image.
        max_queue: The images that wait or are being worked on, over all requests.
        timeout: The seconds in which a body must have arrived.
    """

    max_megabytes: float = 32
    max_megapixels: float = 64
    max_queue: int = 256
    timeout: float = 30

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 < value < math.inf:
                raise InputError(f"--{name.replace('_', '-')} must be above 0, not {value}.")

    @property
    def body_bytes(self) -> int:
        return round(self.max_megabytes * 1e6)

    @property
    def buffered_bytes(self) -> int:
        """For the bodies of all requests together."""
        return max(_LEAST_UPLOAD_BYTES, _UPLOADS * self.body_bytes)

    @property
    def pixels(self) -> int:
        return round(self.max_megapixels * 1e6)

    @property
    def work_bytes(self) -> int:
        """For parsing one body or decoding one image: a body, and nearly 6 bytes a pixel."""
        decoding = self.body_bytes + round(5.75 * self.pixels)
        return max(_LEAST_WORK_BYTES, decoding, 12 * self.body_bytes)


class Capacity:
    """Something of which requests hold a part, such as places in the queue. For one event loop."""

    def __init__(self, total: int, name: str) -> None:
        self.total, self.used, self._name = total, 0, name

    def require(self, amount: int) -> None:
        if self.used + amount > self.total:
            raise HTTPException(503, f"The {self._name} is full. Try again.", {"Retry-After": "1"})

    @contextmanager
    def lease(self) -> Iterator[Callable[[int], None]]:
        """A function that takes an amount. All that it took is given back when the block ends."""
        held = 0

        def take(amount: int) -> None:
            nonlocal held
            self.require(amount)
            held += amount
            self.used += amount

        try:
            yield take
        finally:
            self.used -= held
