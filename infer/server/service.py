"""A model at work: from the bodies of requests to predictions, within the limits."""

import asyncio
import io
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from modekit.core.images import ImageError, Pixels
from modekit.core.loading import cores
from modekit.infer.predictor import Prediction, Predictor
from modekit.infer.server.batching import Batcher
from modekit.infer.server.limits import Capacity, Limits
from modekit.infer.server.metrics import Metrics
from modekit.infer.server.readers import Readers

T = TypeVar("T")


class Service:
    """`when_idle` is the same model on more threads, for an image that comes alone."""

    def __init__(self, predictor: Predictor, when_idle: Predictor | None, limits: Limits) -> None:
        self.predictor, self._when_idle, self.limits = predictor, when_idle or predictor, limits
        self._queue = Capacity(limits.max_queue, "queue")
        self._buffer = Capacity(limits.buffered_bytes, "memory for uploads")
        self.metrics = Metrics(predictor.card, lambda: self._queue.used)
        self.readers = Readers(predictor.card.frame, limits)
        workers = max(1, cores() // predictor.threads) if predictor.device == "cpu" else 1
        self._batcher = Batcher(self._run, predictor.batch_size, workers)

    def close(self) -> None:
        self.readers.close()
        self._batcher.close()

    @asynccontextmanager
    async def receiving(
        self, request: Request, read: Callable[[bytes], Awaitable[T]]
    ) -> AsyncIterator[T]:
        """What `read` makes of a body, which counts against the memory for uploads meanwhile.

        A client takes no place in the queue while it sends, so one that stalls holds up no other.
        """
        if request.headers.get("content-encoding", "identity") != "identity":
            raise HTTPException(415, "Send the body without a Content-Encoding.")
        self._check_size(declared := int(request.headers.get("content-length", 0)))
        self._buffer.require(declared)
        self._queue.require(1)
        with self._buffer.lease() as take:
            yield await read(await self._receive(request, take))

    async def predict(self, images: Sequence[bytes | Pixels]) -> list[Prediction | ImageError]:
        """An outcome for each file, or for each array of the model's size."""
        with self._queue.lease() as take:
            take(len(images))
            # A failure must not give back the places of images that are still being worked on.
            outcomes = await asyncio.gather(*map(self._outcome, images), return_exceptions=True)
        return [_or_raise(outcome) for outcome in outcomes]

    async def _receive(self, request: Request, take: Callable[[int], None]) -> bytes:
        body = io.BytesIO()
        try:
            async with asyncio.timeout(self.limits.timeout):
                async for chunk in request.stream():
                    self._check_size(body.tell() + len(chunk))
                    take(len(chunk))
                    body.write(chunk)
        except TimeoutError:
            late = f"The body did not arrive within {self.limits.timeout:g} seconds."
            raise HTTPException(408, late, {"Connection": "close"}) from None
        except ClientDisconnect:
            raise HTTPException(400, "The client hung up.") from None
        return body.getvalue()  # which is no copy

    def _check_size(self, size: int) -> None:
        if size > self.limits.body_bytes:
            raise HTTPException(413, f"A body may have {self.limits.max_megabytes:g} MB at most.")

    async def _outcome(self, image: bytes | Pixels) -> Prediction | ImageError:
        pixels = await self.readers.decode(image) if isinstance(image, bytes) else image
        if isinstance(pixels, ImageError):
            self.metrics.unreadable.inc()
            return pixels
        prediction = await self._batcher.submit(pixels)
        self.metrics.add_prediction(prediction)
        return prediction

    def _run(self, images: Pixels) -> list[Prediction]:
        self.metrics.batch_size.observe(len(images))
        alone = self._queue.used == 1
        return (self._when_idle if alone else self.predictor).predict_pixels(images)


def _or_raise(outcome: Prediction | BaseException) -> Prediction | ImageError:
    if isinstance(outcome, Prediction | ImageError):
        return outcome
    raise outcome
