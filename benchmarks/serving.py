"""`modekit serve` under load. The clients run on the same cores as the server. For Linux.

python benchmarks/serving.py MODEL.onnx FOLDER [--device cuda]    its rate and latencies
python benchmarks/serving.py MODEL.onnx FOLDER --soak 20000       its answers and memory
python benchmarks/serving.py MODEL.onnx FOLDER --worst [KIND...]  its memory at the limits
"""

import argparse
import io
import json
import random
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from statistics import median

import costly_requests
import numpy as np
import psutil
from common import hardware, interleaved, modekit
from PIL import Image

from modekit.cli.show import table
from modekit.core.data.listing import list_images
from modekit.infer import Predictor, predict

CLIENTS, STALLED, COSTLY_CLIENTS, LONE_REQUESTS = 8, 50, 16, 100
TOLERANCE = {"cpu": 1e-5, "cuda": 5e-3}
PREDICT = "modekit predict, without its start-up"


class Server:
    """Each thread keeps a connection of its own."""

    def __init__(self, pid: int, port: int, stack: ExitStack) -> None:
        self._process, self._port = psutil.Process(pid), port
        self._stack, self._own = stack, threading.local()

    def cpu_seconds(self) -> float:
        return sum(self._process.cpu_times()[:2])

    def megabytes(self) -> float:
        """Resident, with its child processes. Libraries that they share count twice."""
        total = 0
        for process in [self._process, *self._process.children()]:
            with suppress(psutil.NoSuchProcess):
                forked = process != self._process and process.cmdline() == self._process.cmdline()
                total += 0 if forked else process.memory_info().rss  # until exec, it is the same
        return total / 1e6

    def connect(self) -> HTTPConnection:
        return HTTPConnection("127.0.0.1", self._port, timeout=120)

    def ask(self, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        if not hasattr(self._own, "connection"):
            self._own.connection = self._stack.enter_context(closing(self.connect()))
        self._own.connection.request("GET" if body is None else "POST", path, body)
        reply = self._own.connection.getresponse()
        return reply.status, reply.read()

    def begin(self, length: int) -> HTTPConnection:
        """A request of which only the first bytes are sent."""
        connection = self.connect()
        connection.request("POST", "/predict", b"\xff\xd8", {"Content-Length": str(length)})
        return connection

    @contextmanager
    def stalled_clients(self) -> Iterator[None]:
        with ExitStack() as stack:
            for _ in range(STALLED):
                stack.enter_context(closing(self.begin(1000)))
            yield

    def metric(self, name: str) -> float:
        self._own.__dict__.clear()  # the server has closed a connection that was long idle
        return float(re.findall(rf"^{name} (.*)", self.ask("/metrics")[1].decode(), re.M)[0])


@contextmanager
def started(command: Sequence[object]) -> Iterator[Server]:
    words = list(map(str, command))
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process, ExitStack() as stack:
        stack.callback(process.terminate)
        assert process.stdout
        yield Server(process.pid, int(process.stdout.readline().rsplit(b":", 1)[-1]), stack)


def measure_rates(ours: Server, paths: list[str], given: argparse.Namespace) -> None:
    files, latencies = [Path(path).read_bytes() for path in paths], dict[str, list[float]]()

    def ask(name: str, server: Server, file: bytes) -> None:
        start = time.perf_counter()
        assert server.ask("/predict", file)[0] == 200
        latencies.setdefault(name, []).append(time.perf_counter() - start)

    def load(name: str, server: Server, stalled: bool = False) -> None:
        with (
            ThreadPoolExecutor(CLIENTS) as pool,
            server.stalled_clients() if stalled else ExitStack(),
        ):
            list(pool.map(partial(ask, name, server), files))

    def from_disk(some: list[str]) -> Callable[[], object]:
        return lambda: predict(given.model, some, out=io.StringIO(), device=given.device)

    plain_endpoint = [sys.executable, Path(__file__).with_name("plain_endpoint.py")]
    with started([*plain_endpoint, given.model, given.device]) as plain:
        servers = {"modekit serve": ours, "a plain endpoint": plain}
        for start in range(0, LONE_REQUESTS, 10):
            for name, server in servers.items():
                for file in files[start : start + 10]:
                    ask(f"{name}, one client", server, file)
        jobs = {name: partial(load, name, server) for name, server in servers.items()}
        beside = f"modekit serve, beside {STALLED} stalled clients"
        jobs |= {beside: partial(load, beside, ours, stalled=True)}
        jobs |= {PREDICT: from_disk(paths), "start-up": from_disk(paths[:1])}

        def cpu_seconds() -> float:
            return time.process_time() + ours.cpu_seconds() + plain.cpu_seconds()

        def metered(name: str) -> None:
            before = cpu_seconds()
            jobs[name]()
            cpu[name] += (cpu_seconds() - before) / given.rounds

        cpu = dict.fromkeys(jobs, 0.0)
        timed = interleaved({name: partial(metered, name) for name in jobs}, given.rounds)
    seconds = {name: np.array(each) for name, each in timed.items()}
    cpu[PREDICT] -= cpu["start-up"]
    seconds[PREDICT] -= seconds.pop("start-up").min()

    def milliseconds(name: str) -> list[str]:
        found = np.percentile(latencies[name], [50, 95, 99]) if name in latencies else []
        return [f"{1000 * each:.0f}" for each in found] or [""] * 3

    rows = []
    for name, own in seconds.items():
        shares = seconds[PREDICT] / own
        share = f"{median(shares):.0%} ({shares.min():.0%} to {shares.max():.0%})"
        rows.append(
            [
                name,
                f"{len(files) / median(own):.1f}",
                share,
                f"{1000 * cpu[name] / len(files):.1f}",
                *milliseconds(name),
            ]
        )
    rows += [[name, "", "", "", *milliseconds(name)] for name in latencies if name not in seconds]
    table(
        [
            f"{CLIENTS} clients",
            "images a second",
            "of predict's",
            "CPU ms each",
            "median ms",
            "95%",
            "99%",
        ],
        rows,
    )
    mean = ours.metric("modekit_batch_size_sum") / ours.metric("modekit_batch_size_count")
    print(f"A batch had {mean:.1f} images on average")
    own, other = (median(latencies[f"{name}, one client"]) for name in servers)
    print(f"A lone client waits {own / other:.2f} times as long as at the plain endpoint")
    share = median(seconds[PREDICT] / seconds["modekit serve"])
    print(f"{CLIENTS} clients get {share:.0%} of predict's rate")


def at_the_limits(server: Server, requests: list[costly_requests.Request]) -> str:
    """Each client repeats its request for as long as it is told that the server is full."""

    def insist(number: int) -> int:
        while (status := server.ask(*requests[number % len(requests)])[0]) == 503:
            time.sleep(1)
        return status

    def watch(measure: Callable[[], float]) -> float:
        most = 0.0
        while not all(job.done() for job in jobs):
            most = max(most, measure())
            time.sleep(0.02)
        return most

    def health() -> float:
        start = time.perf_counter()
        assert server.ask("/health")[0] == 200
        return time.perf_counter() - start

    with ThreadPoolExecutor(COSTLY_CLIENTS + 2) as pool:
        jobs = [pool.submit(insist, number) for number in range(COSTLY_CLIENTS)]
        megabytes, seconds = pool.map(watch, [server.megabytes, health])
    statuses = sorted(Counter(job.result() for job in jobs).items())
    answers = ", ".join(f"{count} with {status}" for status, count in statuses)
    return f"{answers}. At most {megabytes:.0f} MB, and {seconds:.3f} s for /health"


def measure_worst(server: Server, given: argparse.Namespace) -> None:
    """One server takes all the kinds together, or with --apart, first each in turn."""
    kinds = costly_requests.kinds(Predictor(given.model, device="cpu").card.size)
    if unknown := set(given.worst) - kinds.keys():
        sys.exit(f"{', '.join(unknown)}: the kinds are {', '.join(kinds)}")
    requests = {name: kinds[name]() for name in given.worst or kinds}
    assert server.ask("/health")[0] == 200
    print(f"At rest it has {server.megabytes():.0f} MB")
    groups = {name: [request] for name, request in requests.items() if given.apart}
    groups["together"] = list(requests.values())
    for name, group in groups.items():
        print(f"{COSTLY_CLIENTS} clients, {name}: {at_the_limits(server, group)}", flush=True)


def bad_requests(server: Server, file: bytes) -> list[tuple[Callable[[], int], int]]:
    """Each with the status that it must get."""

    def post(path: str, body: bytes) -> Callable[[], int]:
        return lambda: server.ask(path, body)[0]

    def too_long() -> int:
        with closing(server.begin(10**9)) as connection:
            return connection.getresponse().status

    def after_hanging_up() -> int:
        server.begin(1000).close()
        return server.ask("/no/such/page")[0]

    Image.new("1", (9000, 9000)).save(huge := io.BytesIO(), "PNG")
    return [
        (post("/predict", b""), 422),
        (post("/predict", b"no image"), 422),
        (post("/predict", file[: len(file) // 2]), 422),
        (post("/predict", huge.getvalue()), 413),
        (post("/predict?top_k=0", file), 400),
        (post("/v2/models/model/infer", b'{"inputs": ['), 400),
        (too_long, 413),
        (after_hanging_up, 404),
    ]


def soak(server: Server, paths: list[str], given: argparse.Namespace) -> bool:
    """An answer is right if it has the probabilities that its own file gets without a server."""
    files, tolerance = [Path(path).read_bytes() for path in paths], TOLERANCE[given.device]
    predictions = Predictor(given.model, device=given.device).predict(files)
    expected = np.stack([each.probabilities for each in predictions])
    alike = [np.abs(expected - row).max(axis=1) <= 2 * tolerance for row in expected]
    distinct = np.flatnonzero(np.sum(alike, axis=1) == 1)  # so that any mix-up shows
    bad = bad_requests(server, files[0])

    def outcome(number: int) -> str:
        try:
            if number % 10 == 0:
                send, status = bad[number // 10 % len(bad)]
                return "refused as it should be" if send() == status else "wrong"
            own = random.Random(number).choice(distinct)
            status, body = server.ask("/predict?probabilities=true", files[own])
        except (OSError, HTTPException):
            return "lost"
        rows = json.loads(body)["predictions"] if status == 200 else []
        found = [list(row["probabilities"].values()) for row in rows]
        right = len(found) == 1 and np.abs(found[0] - expected[own]).max() <= tolerance
        return "right" if right else "wrong"

    counts, megabytes = Counter[str](), []
    with ThreadPoolExecutor(CLIENTS) as pool:
        for numbers in np.array_split(np.arange(given.soak), 10):
            with server.stalled_clients():
                counts.update(pool.map(outcome, numbers.tolist()))
            megabytes.append(
                pool.submit(server.metric, "process_resident_memory_bytes").result() / 1e6
            )
    print(f"{given.soak} requests on {len(distinct)} files, beside {STALLED} stalled clients")
    print(", ".join(f"{counts[kind]} {kind}" for kind in sorted({*counts, "lost", "wrong"})))
    print("The server's megabytes after each tenth:", *(f"{each:.0f}" for each in megabytes))
    return not counts["lost"] and not counts["wrong"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder")
    parser.add_argument("--device", choices=TOLERANCE, default="cpu")
    parser.add_argument("--images", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--soak", type=int, metavar="REQUESTS")
    parser.add_argument("--worst", nargs="*", metavar="KIND")
    parser.add_argument("--apart", action="store_true", help="with --worst, each kind alone too")
    given = parser.parse_args()
    paths = list(list_images([given.folder], []))
    paths = random.Random(0).sample(paths, min(given.images, len(paths)))
    print(f"{hardware()}, on {given.device}")
    options = ["--port", 0, "--name", "model", "--device", given.device]
    with started(modekit("serve", given.model, *options)) as server:
        if given.worst is not None:
            measure_worst(server, given)
        elif not given.soak:
            measure_rates(server, paths, given)
        elif not soak(server, paths, given):
            sys.exit(1)


if __name__ == "__main__":
    main()
