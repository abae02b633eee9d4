"""The endpoint that one would write oneself: one image at a time, on all cores.

python benchmarks/plain_endpoint.py MODEL.onnx DEVICE
"""

import socket
import sys

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from modekit.infer import Predictor


def main() -> None:
    predictor = Predictor(sys.argv[1], device=sys.argv[2], batch_size=1)

    async def predict(request: Request) -> JSONResponse:
        [found] = predictor.predict(await request.body())
        return JSONResponse({"label": found.label, "confidence": found.confidence})

    app = Starlette(routes=[Route("/predict", predict, methods=["POST"])])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        print(f"Serving on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        uvicorn.Server(uvicorn.Config(app, http="h11", log_level="error")).run([listener])


if __name__ == "__main__":
    main()
