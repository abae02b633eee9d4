"""Ctrl-C and SIGTERM: they wait until a step has ended, and then say how to go on."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from modekit.core.errors import ModekitError


class Interrupted(ModekitError):
    """Training was told to stop, and can be resumed."""


@contextmanager
def _handling(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    allowed = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if allowed else ()
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


@contextmanager
def interruptible(resume_command: str) -> Iterator[None]:
    try:
        with _handling(signal.default_int_handler):
            yield
    except (KeyboardInterrupt, Interrupted) as stop:
        raise Interrupted(f"{str(stop) or 'Stopped.'} To go on: {resume_command}") from None


@contextmanager
def deferred_signals() -> Iterator[threading.Event]:
    """An event that the first signal sets. A second signal acts at once."""
    asked = threading.Event()

    def defer(*_: object) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()

    with _handling(defer):
        yield asked
