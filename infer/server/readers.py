"""Parsing bodies and decoding images, off the event loop and within a budget of memory."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import LifoQueue
from typing import TypeVar

from starlette.exceptions import HTTPException

from modekit.core.images import Frame, ImageError, ImageTooLarge, Pixels, load_image
from modekit.core.loading import cores
from modekit.infer.server import costs
from modekit.infer.server.isolation import OverBudget, Subprocess
from modekit.infer.server.limits import Limits

T = TypeVar("T")

_BYTES_A_THREAD = 48_000_000
_MOST_THREADS, _CORES_A_PROCESS = 16, 4


class Readers:
    """Small jobs run in threads. Large ones queue for a process, and so hold up no small one."""

    def __init__(self, frame: Frame, limits: Limits) -> None:
        self._frame, self._limits = frame, limits
        # Two at least, so that one slow file does not hold up all the others.
        self._small = ThreadPoolExecutor(max(2, min(cores(), _MOST_THREADS)), "reading")
        count = max(1, min(cores(), _MOST_THREADS) // _CORES_A_PROCESS)
        self._large = ThreadPoolExecutor(count, "watching")
        self._processes = [Subprocess(limits.work_bytes) for _ in range(count)]
        self._idle: LifoQueue[Subprocess] = LifoQueue()  # so the others start only under load
        for process in self._processes:
            self._idle.put(process)

    def close(self) -> None:
        self._small.shutdown(cancel_futures=True)
        self._large.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.close()

    async def parse(self, work: Callable[[], T], cost: Callable[[], float]) -> T:
        """`work` must pickle, and `cost` gives the bytes that it may take."""
        try:
            return await self._run(work, cost)
        except OverBudget:
            advice = "Send fewer images at once, or send them in binary."
            raise HTTPException(413, f"Parsing the body takes {self._too_much}. {advice}") from None

    async def decode(self, file: bytes) -> Pixels | ImageError:
        arguments = (file, self._frame, self._limits.pixels)
        try:
            work = partial(_decode, *arguments)
            return await self._run(work, partial(costs.of_image, *arguments))
        except OverBudget:
            return ImageTooLarge("", f"decoding it takes {self._too_much}")

    @property
    def _too_much(self) -> str:
        return f"more than the limit of {self._limits.work_bytes / 1e6:.0f} MB of memory"

    async def _run(self, work: Callable[[], T], cost: Callable[[], float]) -> T:
        run = asyncio.get_running_loop().run_in_executor
        done = await run(self._small, lambda: [work()] if cost() <= _BYTES_A_THREAD else [])
        return done[0] if done else await run(self._large, self._isolated, work)

    def _isolated(self, work: Callable[[], T]) -> T:
        process = self._idle.get()
        try:
            return process.call(work)
        finally:
            self._idle.put(process)


def _decode(file: bytes, frame: Frame, max_pixels: int) -> Pixels | ImageError:
    try:
        return load_image(file, frame, max_pixels=max_pixels)
    except ImageError as error:
        return type(error)(error.path, error.cause)  # the traceback would keep the file alive
