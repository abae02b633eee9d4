"""What a server tells Prometheus."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from modekit.core.card import Card
from modekit.infer.predictor import Prediction

_RECENT_IMAGES = 1000


class Metrics:
    """Every series starts at 0: Prometheus's `increase()` misses the event that creates one."""

    def __init__(self, card: Card, queued: Callable[[], float]) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        ours: dict[str, Any] = {"namespace": "modekit", "registry": self.registry}
        self._requests = Counter("requests", "Requests answered", ["route", "status"], **ours)
        self._seconds = Histogram("request_seconds", "Time to answer", ["route"], **ours)
        self._images = Counter("images", "Images classified, by predicted label", ["label"], **ours)
        for label in card.classes:
            self._images.labels(label)
        self.unreadable = Counter("unreadable_images", "Files that gave no image", **ours)
        sizes = [2**power for power in range(8)]
        self.batch_size = Histogram("batch_size", "Images run together", buckets=sizes, **ours)
        Gauge("queued_images", "Images waiting or being worked on", **ours).set_function(queued)
        tenths = [tenth / 10 for tenth in range(1, 11)]
        self._confidence = Histogram("confidence", "Of each answer", buckets=tenths, **ours)
        # A file without a rule has no such series, as a share of 0 would be false comfort.
        rules = {"uncertain": card.min_confidence, "unknown": card.unknown}
        self._flags = {
            name: _Flag(name, self.registry) for name, rule in rules.items() if rule is not None
        }

    def add_route(self, route: str, statuses: Iterable[int]) -> None:
        self._seconds.labels(route)
        for status in statuses:
            self._requests.labels(route, status)

    def add_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def add_prediction(self, prediction: Prediction) -> None:
        self._images.labels(prediction.label).inc()
        self._confidence.observe(prediction.confidence)
        for name, flag in self._flags.items():
            flag.add(getattr(prediction, name))


class _Flag:
    """How many images were flagged in all, and what share of the latest."""

    def __init__(self, name: str, registry: CollectorRegistry) -> None:
        self._recent: deque[bool] = deque(maxlen=_RECENT_IMAGES)
        self._total = Counter(f"modekit_{name}_images", f"Flagged as {name}", registry=registry)
        share = Gauge(f"modekit_{name}_share", f"Of the last {_RECENT_IMAGES}", registry=registry)
        share.set_function(lambda: sum(self._recent) / max(1, len(self._recent)))

    def add(self, flagged: bool) -> None:
        self._recent.append(flagged)
        self._total.inc(flagged)
