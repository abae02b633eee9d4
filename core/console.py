"""Notes and progress bars. Both go to standard error, and leave standard output to results."""

import logging
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TextIO

from rich import progress
from rich.console import Console

log = logging.getLogger("modekit")
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

Progress = Callable[[str, int, int | None], object]

_SECONDS_BETWEEN_LINES = 30
_callback: ContextVar[Progress | None] = ContextVar("progress", default=None)


@contextmanager
def reporting(callback: Progress | None) -> Iterator[None]:
    """Within the block, each bar also calls `callback(stage, done, total)`."""
    token = _callback.set(callback or _callback.get())
    try:
        yield
    finally:
        _callback.reset(token)


@contextmanager
def only_warnings() -> Iterator[None]:
    """Within the block there are no notes. Progress bars stay."""
    level = log.level
    log.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        log.setLevel(level)


def command_line(words: Iterable[object]) -> str:
    """A command to copy into this system's shell."""
    quote = _quote_for_windows if sys.platform == "win32" else shlex.quote
    return " ".join(quote(str(word)) for word in words)


def _quote_for_windows(word: str) -> str:
    """`subprocess.list2cmdline` would leave the shell's own signs, such as `&`, bare."""
    if re.fullmatch(r"[\w.:/\\=+-]+", word):
        return word
    return '"' + re.sub(r"\\+$", r"\g<0>\g<0>", word) + '"'


class Bar:
    """A progress bar on a terminal. In a log file it is a line twice a minute."""

    def __init__(
        self,
        title: str,
        total: int | None,
        done: int = 0,
        beside: TextIO | None = None,
        visible: bool = True,
    ) -> None:
        """`beside` is a stream written meanwhile. If it is the terminal, a bar would garble it."""
        visible &= (stderr.is_terminal or stderr.is_jupyter) and not (beside and beside.isatty())
        visible &= log.level < logging.ERROR
        self._progress = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=20),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[status]}", markup=False),
            progress.TimeRemainingColumn(),
            console=stderr,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,
            disable=not visible,
        )
        self._task = self._progress.add_task(title, total=total, completed=done, status="")
        self._logged_at = time.monotonic()

    def __enter__(self) -> "Bar":
        if not self._progress.disable:
            self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def advance(self, by: int = 1, status: str = "") -> None:
        self._progress.update(self._task, advance=by, status=status)
        task = self._progress.tasks[0]
        if callback := _callback.get():
            callback(task.description, int(task.completed), int(task.total) if task.total else None)
        if self._progress.disable and time.monotonic() - self._logged_at > _SECONDS_BETWEEN_LINES:
            self._logged_at = time.monotonic()
            count = f"{task.completed:.0f}" + (f"/{task.total}" if task.total else "")
            left = f"{task.time_remaining / 60:.1f} min left" if task.time_remaining else ""
            log.info("  ".join(filter(None, [task.description, count, status, left])))
