"""`POST /predict`: image files in, and what `modekit predict --json` prints out."""

import json
from collections.abc import AsyncGenerator
from dataclasses import asdict, replace

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from python_multipart.multipart import parse_options_header
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import Response

from modekit.core.errors import explain
from modekit.core.images import ImageError, ImageTooLarge
from modekit.core.loading import Failure
from modekit.infer.job import PredictResult
from modekit.infer.predictor import Prediction
from modekit.infer.rows import Columns
from modekit.infer.server.service import Service


class _Options(BaseModel):
    model_config = ConfigDict(extra="forbid")

    top_k: int = Field(default=1, ge=1)
    probabilities: bool = False
    min_confidence: float | None = Field(default=None, ge=0, le=1)


async def predict(service: Service, request: Request) -> Response:
    """A file's name comes back as its `path`, and is used for nothing else."""
    try:
        options = _Options.model_validate(dict(request.query_params))
    except ValidationError as error:
        known = ", ".join(_Options.model_fields)
        raise HTTPException(400, f"{explain(error)}. The options are: {known}.") from None
    async with service.body(request) as body:
        if request.headers.get("content-type", "").lower().startswith("multipart/"):
            names, files = await _parts(service, request, body)
        else:
            names, files = [""], [body]
        outcomes = await service.predict(files)
    columns = Columns.of(service.predictor.card, **options.model_dump())
    rows, failures = [], []
    for name, outcome in zip(names, outcomes, strict=True):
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


async def _parts(service: Service, request: Request, body: bytes) -> tuple[list[str], list[bytes]]:
    async def chunks() -> AsyncGenerator[bytes, None]:
        yield body

    most = service.limits.max_queue
    parser = MultiPartParser(request.headers, chunks(), max_files=most, max_fields=0)
    parser.spool_max_size = len(body)  # nothing is written to disk
    try:
        form = await parser.parse()
    except MultiPartException as error:
        if error.message.startswith("Too many files"):
            service.check_count(most + 1)
        cause = "A part has no file name." if "fields" in error.message else error.message
        raise HTTPException(400, f"{cause} Send files, as curl -F file=@photo.jpg does.") from None
    files = [part for _, part in form.multi_items() if isinstance(part, UploadFile)]
    contents = [await file.read() for file in files]
    await form.close()
    boundary = parse_options_header(request.headers["content-type"])[1][b"boundary"]
    if not files or b"--" + boundary + b"--" not in body:  # the parser drops a part that is cut off
        raise HTTPException(400, "The multipart body holds no file, or is cut off.")
    return [file.filename or "" for file in files], contents
