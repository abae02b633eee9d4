"""Image files as clients wrap them: in a form, in JSON, in base64 or in a data URL."""

import base64
import io
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, unquote

from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.exceptions import HTTPException

_IMAGE_FIELDS = ("image", "images", "file", "files")
_HINT = "Send files, as curl -F file=@photo.jpg does, or base64 in a field named 'image'."
_MOST_FIELDS, _MOST_HEADER_BYTES, _CHUNK_BYTES = 100, 8192, 2**18
_CONTROL, _NETPBM = re.compile(rb"[\x00-\x08\x0e-\x1f]"), re.compile(rb"P[1-7f]\s")
_FIELD = re.compile(rb"[\w.%\[\]-]{1,64}=")


@dataclass
class Upload:
    """A request's image files with their names, and the fields that may be options."""

    most: int
    options: tuple[str, ...]
    names: list[str] = field(default_factory=list)
    files: list[bytes] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)

    def add_file(self, name: str, content: bytes) -> None:
        check_count(len(self.files) + 1, self.most)
        self.names.append(name)
        self.files.append(content)

    def add_field(self, name: str, value: Any) -> None:
        """A field that is neither an option nor an image, such as a form's button, is dropped."""
        if name in self.options:
            if value not in (None, ""):
                self.fields[name] = value if isinstance(value, int | float) else f"{value!s:.100}"
        elif name.removesuffix("[]") in _IMAGE_FIELDS or _is_data_url(value):
            for text in value if isinstance(value, list) else [value] if value else []:
                try:
                    self.add_file("", from_base64(text))
                except ValueError as error:
                    raise HTTPException(400, f"In '{name:.100}', {error}. {_HINT}") from None


def check_count(images: int, most: int) -> None:
    if images > most:
        raise HTTPException(413, f"A request may hold {most} images at most.")


def from_base64(text: object) -> bytes:
    """Either alphabet, with or without line breaks, padding and a data URL's prefix."""
    if not isinstance(text, str):
        raise ValueError("an image must be base64 text")
    if text.startswith(("http://", "https://")):
        raise ValueError("an image is a URL, and this server fetches none")
    if _is_data_url(text):
        text = unquote(text.partition(",")[2])
    try:
        data = text.encode("ascii").translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n")
        return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except ValueError:
        raise ValueError("an image is not valid base64") from None


def _is_data_url(value: object) -> bool:
    return isinstance(value, str) and bool(re.match(r"data:[\w/+.;= -]{0,200};base64,", value))


def is_text(body: bytes) -> bool:
    """The Content-Type cannot tell: curl and urllib call any body a form."""
    return bool(body) and not _CONTROL.search(body, 0, 64) and not _NETPBM.match(body)


def read_text(upload: Upload, body: bytes) -> Upload:
    """Text that is none of JSON, base64 and a form is taken for a file, so decoding names it."""
    if re.match(rb'(\xef\xbb\xbf)?\s*[{\["]', body):
        return _read_json(upload, body)
    with suppress(ValueError):
        upload.add_file("", from_base64(body.decode("ascii")))
        return upload
    if not _FIELD.match(body):
        upload.add_file("", body)
        return upload
    for name, value in parse_qsl(body.decode(errors="replace")):
        upload.add_field(name, value.replace(" ", "+"))  # curl -d leaves base64's + unescaped
    return _with_images(upload, "form")


def _read_json(upload: Upload, body: bytes) -> Upload:
    try:
        document = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"The body is not valid JSON: {error}.") from None
    for name, value in document.items() if isinstance(document, dict) else [("image", document)]:
        upload.add_field(name, value)
    return _with_images(upload, "JSON")


def _with_images(upload: Upload, kind: str) -> Upload:
    if not upload.files:
        raise HTTPException(400, f"The {kind} holds no file. {_HINT}")
    return upload


def read_multipart(upload: Upload, body: bytes, content_type: str) -> Upload:
    if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
        raise HTTPException(400, f"The Content-Type names no boundary. {_HINT}")
    parts = _Parts(upload)
    events = ("part_begin", "header_field", "header_value", "header_end", "part_data", "part_end")
    callbacks: Any = {f"on_{event}": getattr(parts, event) for event in events}
    try:
        parser = MultipartParser(boundary, callbacks)
        for start in range(0, len(body), _CHUNK_BYTES):
            parser.write(body[start : start + _CHUNK_BYTES])
    except ValueError as error:
        raise HTTPException(400, f"The multipart body is malformed: {error}. {_HINT}") from None
    if b"--" + boundary + b"--" not in body:  # the parser drops a part that is cut off
        raise HTTPException(400, "The multipart body is cut off.")
    return _with_images(upload, "form")


class _Parts:
    """The parser's callbacks. Starlette's own run on the event loop, and spool files to disk."""

    def __init__(self, upload: Upload) -> None:
        self._upload, self._count = upload, 0

    def part_begin(self) -> None:
        self._count += 1
        if self._count > self._upload.most + _MOST_FIELDS:
            raise ValueError("it has too many fields")
        self._name = self._value = self._disposition = b""
        self._header_bytes, self._content = 0, io.BytesIO()

    def header_field(self, data: bytes, start: int, end: int) -> None:
        self._name += self._of_header(data[start:end])

    def header_value(self, data: bytes, start: int, end: int) -> None:
        self._value += self._of_header(data[start:end])

    def header_end(self) -> None:
        if self._name.lower() == b"content-disposition":
            self._disposition = self._value
        self._name = self._value = b""

    def part_data(self, data: bytes, start: int, end: int) -> None:
        self._content.write(data[start:end])

    def part_end(self) -> None:
        given, content = parse_options_header(self._disposition)[1], self._content.getvalue()
        if b"filename" in given or (content and _CONTROL.search(content, 0, 64)):
            self._upload.add_file(given.get(b"filename", b"").decode(errors="replace"), content)
        else:
            name = given.get(b"name", b"").decode(errors="replace")
            self._upload.add_field(name, content.decode("latin-1"))

    def _of_header(self, piece: bytes) -> bytes:
        self._header_bytes += len(piece)
        if self._header_bytes > _MOST_HEADER_BYTES:
            raise ValueError("a part's headers are too long")
        return piece
