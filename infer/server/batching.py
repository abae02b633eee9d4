"""Running the images of many requests together."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from modekit.core.images import Pixels
from modekit.infer.predictor import Prediction

Run = Callable[[Pixels], list[Prediction]]
_Answer = asyncio.Future[Prediction]


class Batcher:
    """A batch is whatever has arrived while the workers were busy, so no image waits for company.

    All but `run` happens on one event loop, and needs no lock.
    """

    def __init__(self, run: Run, batch_size: int, workers: int) -> None:
        self._run, self._batch_size, self._idle = run, batch_size, workers
        self._workers = ThreadPoolExecutor(workers, "inference")
        self._waiting: deque[tuple[Pixels, _Answer]] = deque()

    def submit(self, image: Pixels) -> _Answer:
        loop = asyncio.get_running_loop()
        answer: _Answer = loop.create_future()
        self._waiting.append((image, answer))
        loop.call_soon(self._dispatch)  # after the other images of the same request
        return answer

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)

    def _dispatch(self) -> None:
        while self._waiting and self._idle:
            size = min(self._batch_size, -(-len(self._waiting) // self._idle))
            images, answers = zip(*(self._waiting.popleft() for _ in range(size)), strict=True)
            self._idle -= 1
            loop = asyncio.get_running_loop()
            job = loop.run_in_executor(self._workers, self._run, np.stack(images))
            job.add_done_callback(partial(self._deliver, answers))

    def _deliver(self, answers: tuple[_Answer, ...], job: asyncio.Future[list[Prediction]]) -> None:
        self._idle += 1
        self._dispatch()
        for position, answer in enumerate(answers):
            if job.cancelled() or answer.cancelled():
                answer.cancel()
            elif error := job.exception():
                answer.set_exception(error)
            else:
                answer.set_result(job.result()[position])
