"""Letting Ctrl-C and SIGTERM wait until a step has ended."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from modekit.core.errors import ModekitError


class Interrupted(ModekitError):
    """Training was told to stop, and saved its state first."""


@contextmanager
def deferred_signals() -> Iterator[threading.Event]:
    """An event that the first signal sets. A second signal acts at once."""
    asked = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield asked
        return

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def defer(*_: object) -> None:
        asked.set()
        restore()

    previous = {number: signal.signal(number, defer) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield asked
    finally:
        restore()
