"""The routes, and what all of them share: the token, errors as JSON, and the metrics."""

import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from hmac import compare_digest
from importlib.metadata import version

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from modekit.core.console import log
from modekit.core.errors import ModekitError
from modekit.infer.naming import model_name
from modekit.infer.predictor import Predictor
from modekit.infer.server import protocol, uploads
from modekit.infer.server.limits import Limits
from modekit.infer.server.service import Service

Handler = Callable[[Request], Awaitable[Response]]

_STATUSES = {"GET": (200, 401, 404), "POST": (200, 400, 401, 404, 408, 413, 415, 422, 500, 503)}


def create_app(
    predictor: Predictor,
    *,
    name: str | None = None,
    token: str | None = None,
    limits: Limits | None = None,
    when_idle: Predictor | None = None,
) -> Starlette:
    """The server as an ASGI application, to run or to mount in one's own.

    Args:
        predictor: The model. With `threads=1`, each core runs batches of its own.
        name: The model's name in the Open Inference Protocol. By default its file's.
        token: What all but the health checks must send as `Authorization: Bearer TOKEN`.
        limits: What the server refuses.
        when_idle: The same model on more threads, for an image that has the machine to itself.
    """
    service, card = Service(predictor, when_idle, limits or Limits()), predictor.card
    name = model_name(predictor.path, name)

    async def metrics(_: Request) -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def route(path: str, handler: Handler, method: str = "GET", public: bool = False) -> Route:
        service.metrics.add_route(path, _STATUSES[method])
        guarded = partial(_guarded, handler, name, None if public else token)
        return Route(path, partial(_answer, service, path, guarded), methods=[method])

    server = {"name": "modekit", "version": version("modekit"), "extensions": protocol.EXTENSIONS}
    routes = [
        route("/predict", partial(uploads.predict, service), "POST"),
        route("/card", _constant(card.model_dump(mode="json"))),
        route("/metrics", metrics),
        route("/health", _constant({"ready": True}), public=True),
        route("/v2", _constant(server)),
        route("/v2/health/live", _constant({"live": True}), public=True),
        route("/v2/health/ready", _constant({"ready": True}), public=True),
    ]
    config = protocol.model_config(name, card, service.limits.max_queue)
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes += [
            route(model, _constant(protocol.model_metadata(name, card))),
            route(f"{model}/config", _constant(config)),
            route(f"{model}/ready", _constant({"name": name, "ready": True}), public=True),
            route(f"{model}/infer", partial(protocol.infer, service, name), "POST"),
        ]

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        yield
        service.close()

    return Starlette(
        routes=routes, lifespan=lifespan, exception_handlers={HTTPException: _no_route}
    )


def _constant(document: object) -> Handler:
    body = json.dumps(document).encode()

    async def handler(_: Request) -> Response:
        return Response(body, media_type="application/json")

    return handler


async def _guarded(handler: Handler, name: str, token: str | None, request: Request) -> Response:
    if token is not None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not compare_digest(
            given.encode("latin-1"), token.encode()
        ):
            wanted = "Send the server's token, as 'Authorization: Bearer TOKEN'."
            raise HTTPException(401, wanted, {"WWW-Authenticate": "Bearer"})
    if not request.path_params.items() <= {"name": name, "version": protocol.VERSION}.items():
        raise HTTPException(404, f"The one model here is '{name}', version {protocol.VERSION}.")
    return await handler(request)


async def _answer(service: Service, route: str, handler: Handler, request: Request) -> Response:
    start = time.perf_counter()
    try:
        response = await handler(request)
    except HTTPException as refusal:
        response = _error(refusal)
    except Exception as error:  # the other requests go on
        log.error("%s failed: %s: %s", route, type(error).__name__, error)
        cause = str(error) if isinstance(error, ModekitError) else "See the server's log."
        response = _error(HTTPException(500, cause))
    service.metrics.add_request(route, response.status_code, time.perf_counter() - start)
    return response


async def _no_route(_: Request, refusal: Exception) -> Response:
    assert isinstance(refusal, HTTPException)
    hint = f"{refusal.detail}. POST an image file to /predict."
    return _error(HTTPException(refusal.status_code, hint, refusal.headers))


def _error(refusal: HTTPException) -> Response:
    body = json.dumps({"error": refusal.detail})
    return Response(body, refusal.status_code, refusal.headers, "application/json")
