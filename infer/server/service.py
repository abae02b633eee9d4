"""A model at work: from the bodies of requests to predictions, within the limits."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from modekit.core.images import ImageError, Pixels, load_image
from modekit.core.loading import cores
from modekit.infer.predictor import Prediction, Predictor
from modekit.infer.server.batching import Batcher
from modekit.infer.server.limits import Capacity, Limits
from modekit.infer.server.metrics import Metrics

T = TypeVar("T")

_MOST_DECODERS = 16


class Service:
    def __init__(self, predictor: Predictor, limits: Limits) -> None:
        self.predictor, self.limits = predictor, limits
        self._queue = Capacity(limits.max_queue, "queue")
        self._buffer = Capacity(limits.buffered_bytes, "memory for uploads")
        self.metrics = Metrics(predictor.card, lambda: self._queue.used)
        # Two at least, so that one slow file does not hold up all the others.
        self._decoders = ThreadPoolExecutor(max(2, min(cores(), _MOST_DECODERS)), "decoding")
        workers = max(1, cores() // predictor.threads) if predictor.device == "cpu" else 1
        self._batcher = Batcher(self._run, predictor.batch_size, workers)

    def close(self) -> None:
        self._decoders.shutdown(cancel_futures=True)
        self._batcher.close()

    @asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytes]:
        """A request's body, which counts against the memory for uploads until the block ends.

        A client takes no place in the queue while it sends, so one that stalls holds up no other.
        """
        if request.headers.get("content-encoding", "identity") != "identity":
            raise HTTPException(415, "Send the body without a Content-Encoding.")
        self._check_size(int(request.headers.get("content-length", 0)))
        self._queue.require(1)
        with self._buffer.lease() as take:
            yield await self._receive(request, take)

    async def predict(self, images: Sequence[bytes | Pixels]) -> list[Prediction | ImageError]:
        """An outcome for each file, or for each array of the model's size."""
        self.check_count(len(images))
        with self._queue.lease() as take:
            take(len(images))
            # A failure must not give back the places of images that are still being worked on.
            outcomes = await asyncio.gather(*map(self._outcome, images), return_exceptions=True)
        return [_or_raise(outcome) for outcome in outcomes]

    def check_count(self, images: int) -> None:
        if images > self.limits.max_queue:
            raise HTTPException(413, f"A request may hold {self.limits.max_queue} images at most.")

    async def in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._decoders, work)

    async def _receive(self, request: Request, take: Callable[[int], None]) -> bytes:
        body = bytearray()
        try:
            async with asyncio.timeout(self.limits.timeout):
                async for chunk in request.stream():
                    self._check_size(len(body) + len(chunk))
                    take(len(chunk))
                    body += chunk
        except TimeoutError:
            late = f"The body did not arrive within {self.limits.timeout:g} seconds."
            raise HTTPException(408, late, {"Connection": "close"}) from None
        except ClientDisconnect:
            raise HTTPException(400, "The client hung up.") from None
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > self.limits.body_bytes:
            raise HTTPException(413, f"A body may have {self.limits.max_megabytes:g} MB at most.")

    async def _outcome(self, image: bytes | Pixels) -> Prediction | ImageError:
        pixels = (
            await self.in_thread(lambda: self._decode(image)) if isinstance(image, bytes) else image
        )
        if isinstance(pixels, ImageError):
            self.metrics.unreadable.inc()
            return pixels
        prediction = await self._batcher.submit(pixels)
        self.metrics.add_prediction(prediction)
        return prediction

    def _decode(self, file: bytes) -> Pixels | ImageError:
        most = round(self.limits.max_megapixels * 1e6)
        try:
            return load_image(file, self.predictor.card.frame, max_pixels=most)
        except ImageError as error:
            return type(error)(error.path, error.cause)  # the traceback would keep the file alive

    def _run(self, images: Pixels) -> list[Prediction]:
        self.metrics.batch_size.observe(len(images))
        return self.predictor.predict_pixels(images)


def _or_raise(outcome: Prediction | BaseException) -> Prediction | ImageError:
    if isinstance(outcome, Prediction | ImageError):
        return outcome
    raise outcome
