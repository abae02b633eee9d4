"""Calling a function in another process, which is ended if it takes too much memory.

A thread cannot be stopped, and some parsers and decoders hold the interpreter lock for seconds.
`multiprocessing` is not used, as it would run the main script of the server's owner again.
"""

import gc
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, TypeVar

import psutil

from modekit.core.errors import ModekitError
from modekit.infer.server.allocator import return_freed_memory

T = TypeVar("T")

_COMMAND = [sys.executable, "-P", "-c", f"from {__name__} import main; main()"]
_SECONDS_BETWEEN_CHECKS = 0.005


class OverBudget(Exception):
    """The call took more memory than it may."""


class Subprocess:
    """For one call at a time. The process starts at the first, and again after it was ended.

    Args:
        budget: The bytes that it may hold on top of those that it starts with.
    """

    def __init__(self, budget: int) -> None:
        self._budget, self._most = budget, 0
        self._process: psutil.Popen | None = None
        self._pipes = ThreadPoolExecutor(1, "pipes")

    def call(self, work: Callable[[], T]) -> T:
        """Return or raise as `work` does. It and its outcome must pickle."""
        try:
            process = self._running()
            reply = self._pipes.submit(_exchange, process, work)
            while not wait([reply], _SECONDS_BETWEEN_CHECKS).done:
                if _memory(process) > self._most:
                    self._end()
                    raise OverBudget
            result, error = reply.result()
        except (OSError, EOFError, pickle.UnpicklingError, psutil.Error) as failure:
            self._end()
            raise ModekitError("The process that reads large uploads has died.") from failure
        if error:
            raise error
        return result

    def close(self) -> None:
        self._end()
        self._pipes.shutdown()

    def _running(self) -> psutil.Popen:
        if self._process is None or self._process.poll() is not None:
            self._end()
            pipe, environment = subprocess.PIPE, os.environ | {"OPENBLAS_NUM_THREADS": "1"}
            self._process = psutil.Popen(_COMMAND, stdin=pipe, stdout=pipe, env=environment)
            _exchange(self._process, int)  # returns once the imports are done
            self._most = _memory(self._process) + self._budget
        return self._process

    def _end(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(OSError, psutil.Error), process:
                _interpreter(process).kill()


def _interpreter(process: psutil.Process) -> psutil.Process:
    """On Windows, a virtual environment's python.exe only starts the real one."""
    return (process.children() or [process])[-1] if sys.platform == "win32" else process


def _memory(process: psutil.Process) -> int:
    return _interpreter(process).memory_info().rss


def _exchange(process: psutil.Popen, work: Callable[[], Any]) -> tuple[Any, Exception | None]:
    pickle.dump(work, process.stdin)
    process.stdin.flush()
    return pickle.load(process.stdout)


def main() -> None:
    """Answer calls until the server closes the pipe, or is gone."""
    for number in (signal.SIGINT, signal.SIGTERM):  # the server first finishes its requests
        signal.signal(number, signal.SIG_IGN)
    return_freed_memory()
    gc.freeze()
    gc.disable()  # it would walk a large JSON document again and again as that grows
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    with suppress(EOFError, BrokenPipeError):
        while True:
            pickle.dump(_outcome(pickle.load(sys.stdin.buffer)), replies)
            replies.flush()
            gc.collect()


def _outcome(work: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        return None, error
