"""`POST /predict`: image files in, and what `modekit predict --json` prints out."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from modekit.core.errors import explain
from modekit.core.images import ImageError, ImageTooLarge
from modekit.core.loading import Failure
from modekit.infer.job import PredictResult
from modekit.infer.predictor import Prediction
from modekit.infer.rows import Columns
from modekit.infer.server import costs
from modekit.infer.server.encodings import Upload, is_text, read_multipart, read_text
from modekit.infer.server.service import Service


class _Options(BaseModel):
    model_config = ConfigDict(extra="forbid")

    top_k: int = Field(default=1, ge=1)
    probabilities: bool = False
    min_confidence: float | None = Field(default=None, ge=0, le=1)


_OPTIONS = tuple(_Options.model_fields)


async def predict(service: Service, request: Request) -> Response:
    """A file's name comes back as its `path`, and is used for nothing else."""
    options = _options(request.query_params)
    async with service.receiving(request, partial(_read, service, request)) as upload:
        if upload.fields:
            options = _options(upload.fields | dict(request.query_params))
        outcomes = await service.predict(upload.files)
    columns = Columns.of(service.predictor.card, **options.model_dump())
    rows, failures = [], []
    for name, outcome in zip(upload.names, outcomes, strict=True):
        if isinstance(outcome, Prediction):
            rows.append(columns.row(replace(outcome, path=name)))
        else:
            failures.append(Failure(name, outcome.cause))
    result = PredictResult(rows, failures, len(rows), 0, service.predictor.device)
    document, status = vars(result) | {"failures": list(map(asdict, failures))}, 200
    if not rows and isinstance(first := outcomes[0], ImageError):
        document["error"] = f"No image could be read: {first.cause}."
        status = 413 if isinstance(first, ImageTooLarge) else 422
    return Response(json.dumps(document), status, media_type="application/json")


def _options(given: Mapping[str, object]) -> _Options:
    try:
        return _Options.model_validate(dict(given))
    except ValidationError as error:
        known = ", ".join(_OPTIONS)
        raise HTTPException(400, f"{explain(error)}. The options are: {known}.") from None


async def _read(service: Service, request: Request, body: bytes) -> Upload:
    upload = Upload(service.limits.max_queue, _OPTIONS)
    kind = request.headers.get("content-type", "")
    if kind.lower().startswith("multipart/"):
        work = partial(read_multipart, upload, body, kind)
        return await service.readers.parse(work, partial(costs.of_multipart, body))
    if is_text(body):
        work = partial(read_text, upload, body)
        return await service.readers.parse(work, partial(costs.of_text, body))
    upload.add_file("", body)
    return upload
