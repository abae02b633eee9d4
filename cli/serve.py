"""`modekit serve`."""

import signal
import threading
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from modekit.cli.flags import PixelRange
from modekit.cli.models import Device


def serve(
    model: Annotated[Path, Argument(metavar="MODEL.onnx")],
    host: Annotated[str, Option(help="0.0.0.0 opens it to other machines.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 picks a free port.")] = 8000,
    name: Annotated[str | None, Option(help="Its name under /v2. [default: the file's]")] = None,
    max_megabytes: Annotated[float, Option(help="Of a request's body.")] = 32,
    max_megapixels: Annotated[float, Option(help="Of an image.")] = 64,
    max_queue: Annotated[int, Option(help="Images in the queue, over all requests.")] = 256,
    timeout: Annotated[float, Option(help="Seconds in which a body must arrive.")] = 30,
    pixel_range: PixelRange = None,
    device: Device = "auto",
    batch_size: Annotated[int | None, Option(help="[default: 8 on a CPU, 64 on a GPU]")] = None,
    threads: Annotated[
        int | None, Option(help="Cores for a batch. [default: all when idle, and 1 under load]")
    ] = None,
) -> None:
    """Answer HTTP requests with an ONNX file.

    Where MODEKIT_TOKEN is set, clients must send it as a bearer token.
    """
    from modekit.infer import server
    from modekit.infer.server.allocator import return_freed_memory

    def ready(url: str) -> None:
        print(f"Serving on {url}\nTry: curl -F file=@photo.jpg {url}/predict", flush=True)

    return_freed_memory()
    stop = threading.Event()
    before = signal.signal(signal.SIGTERM, lambda *_: stop.set())
    try:
        server.serve(
            model,
            host=host,
            port=port,
            name=name,
            limits=server.Limits(max_megabytes, max_megapixels, max_queue, timeout),
            pixel_range=pixel_range,
            device=device,
            batch_size=batch_size,
            threads=threads,
            on_ready=ready,
            stop=stop,
        )
    finally:
        signal.signal(signal.SIGTERM, before)
