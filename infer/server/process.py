"""Listening on a port until it is told to stop."""

import ipaddress
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import uvicorn

from modekit.core.console import log
from modekit.core.data.reading import GivenRange, with_range
from modekit.core.errors import InputError
from modekit.core.files import StrPath
from modekit.core.loading import cores
from modekit.infer.predictor import Predictor
from modekit.infer.runtime import Device
from modekit.infer.server.app import create_app
from modekit.infer.server.limits import Limits

_TOKEN = "MODEKIT_TOKEN"


def serve(
    model: StrPath,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    name: str | None = None,
    limits: Limits | None = None,
    pixel_range: GivenRange = None,
    device: Device = "auto",
    batch_size: int | None = None,
    threads: int | None = None,
    on_ready: Callable[[str], object] | None = None,
    stop: threading.Event | None = None,
) -> None:
    """Answer requests until Ctrl-C or `stop`, then finish those under way and return.

    Where the environment has `MODEKIT_TOKEN`, clients must send it. No signal handler is
    installed: to stop gracefully on SIGTERM, set `stop` in one of your own.

    Args:
        model: An ONNX file that `export` wrote.
        host: The address to listen on. `0.0.0.0` is every IPv4 address of this machine.
        port: 0 picks a free port.
        name: The model's name in the Open Inference Protocol. By default its file's.
        limits: What the server refuses.
        pixel_range: Black and white in images of more than 8 bits, in place of the file's.
        device: `auto`, `cpu`, `cuda` or `tensorrt`.
        batch_size: The most images that run together: by default 8 on a CPU, and 64 on a GPU.
        threads: The cores for every batch on a CPU. By default a lone image takes all of them,
            and under load each runs batches of its own, which takes a second copy of the model.
        on_ready: Is given the server's URL once it listens.
        stop: An event that ends the server once it is set.

    Raises:
        InputError: The model cannot be opened, the address cannot be used, or the token is empty.
    """
    token, limits, each = _token(), limits or Limits(), 1 if threads is None else threads
    predictor = Predictor(model, device=device, batch_size=batch_size, threads=each)
    predictor, when_idle = with_range(predictor, pixel_range), None
    if threads is None and predictor.device == "cpu" and cores() > 1:
        when_idle = Predictor(model, device="cpu", batch_size=batch_size)
    config = uvicorn.Config(
        create_app(predictor, name=name, token=token, limits=limits, when_idle=when_idle),
        http="h11",  # httptools drops the body of a request that offers HTTP/2, as Java's do
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,
        timeout_keep_alive=75,  # longer than a load balancer keeps an idle connection
        timeout_graceful_shutdown=round(limits.timeout) + 60,
    )
    with _listening(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if token is None and not ipaddress.ip_address(address).is_loopback:
            log.warning("Anyone who reaches this machine can use the model. Set %s", _TOKEN)
        if on_ready:
            on_ready(f"http://{f'[{address}]' if ':' in address else address}:{port}")
        _run(uvicorn.Server(config), listener, stop or threading.Event())


def _token() -> str | None:
    token = os.environ.get(_TOKEN)
    if token is not None and not token.strip():
        raise InputError(f"{_TOKEN} is empty. Give it a value, or unset it to serve without one.")
    return token and token.strip()  # a secret that came from a file ends in a line break


def _listening(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", error)).split(" (while")[0].rstrip(".")
        raise InputError(
            f"Cannot listen on {host}, port {port}: {cause}. Give another --host or --port."
        ) from error
    # asyncio sets this only on sockets of its own making. Without it a reply can wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def _run(server: uvicorn.Server, listener: socket.socket, stop: threading.Event) -> None:
    """In the main thread, uvicorn and asyncio would each take over the process's signals."""
    with ThreadPoolExecutor(1, "serving") as thread:
        running = thread.submit(server.run, [listener])
        try:
            with suppress(KeyboardInterrupt):
                while not stop.is_set() and not running.done():
                    wait([running], 0.1)
        finally:
            server.should_exit = True
        try:
            running.result()
        except KeyboardInterrupt:  # a second Ctrl-C does not wait for the requests under way
            server.force_exit = True
