"""Ctrl-C and SIGTERM. A command or a sweep's worker installs handlers, never a library call."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from modekit.core.errors import ModekitError

_deferred: ContextVar[threading.Event | None] = ContextVar("deferred", default=None)


class Interrupted(ModekitError):
    """A job was told to stop, and can be resumed."""


class Terminated(SystemExit):
    """SIGTERM as an exception, so that open blocks clean up."""


def _stop(number: int, _: object) -> None:
    if (asked := _deferred.get()) and not asked.is_set():
        return asked.set()
    raise KeyboardInterrupt if number == signal.SIGINT else Terminated(128 + number)


@contextmanager
def handling_signals() -> Iterator[None]:
    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    previous = {number: signal.signal(number, _stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def deferred_signals() -> Iterator[threading.Event]:
    """Under `handling_signals`, the first signal only sets this event. A second acts at once."""
    token = _deferred.set(asked := threading.Event())
    try:
        yield asked
    finally:
        _deferred.reset(token)


@contextmanager
def interruptible(resume_command: str) -> Iterator[None]:
    """Say how to go on after a stop. Of nested blocks, the outermost gives the command."""
    try:
        yield
    except (KeyboardInterrupt, Terminated, Interrupted) as stop:
        where = str(stop).partition(" To go on: ")[0] if type(stop) is Interrupted else "Stopped."
        raise Interrupted(f"{where} To go on: {resume_command}") from None
