"""Replies that are sent in pieces without being joined, and errors as problem documents."""

import json
from collections.abc import Mapping, Sequence
from http import HTTPStatus

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from joulewire_protocol.errors import JoulewireError, QuotaError
from joulewire_service.server.byte_budget import Reservation

PROBLEM_MEDIA_TYPE = "application/problem+json"
# Keys of the ASGI scope.
RESERVATION = "joulewire.reservation"
CONNECTION = "joulewire.connection"
WHOLE_REPLY = "joulewire.whole_reply"  # a message that is taken where there is a `Connection`
# libuv refuses a write of 2 GiB. TLS encrypts all that it is given, out of sight of flow control.
_WRITE_BYTES = {"http": 2**30, "https": 2**18}
_HEADERS_BY_STATUS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


class ChunksResponse(Response):
    def __init__(
        self,
        chunks: Sequence[bytes | memoryview],
        media_type: str,
        headers: Mapping[str, str] | None = None,
        status_code: int = 200,
    ) -> None:
        self.chunks, self.size = chunks, sum(map(len, chunks))
        self.status_code, self.background = status_code, None
        self.raw_headers = [
            (b"content-type", media_type.encode()),
            (b"content-length", b"%d" % self.size),
            *((name.lower().encode(), value.encode()) for name, value in (headers or {}).items()),
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        head = {"status": self.status_code, "headers": self.raw_headers}
        reservation: Reservation = scope[RESERVATION]
        reservation.hold_only_reply(self.size)
        step = _WRITE_BYTES[scope["scheme"]]
        if CONNECTION in scope and self.size <= step:
            await send({"type": WHOLE_REPLY, "chunks": self.chunks, **head})
            return
        await send({"type": "http.response.start", **head})
        for chunk in self.chunks:
            for start in range(0, len(chunk), step):
                piece = memoryview(chunk)[start : start + step]
                await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body"})  # returns once the rest has been written


def problem(
    error: JoulewireError, path: str, headers: Mapping[str, str] | None = None
) -> ChunksResponse:
    headers = {**_HEADERS_BY_STATUS.get(error.status, {}), **(headers or {})}
    if isinstance(error, QuotaError) and error.retry_seconds:
        headers["retry-after"] = str(error.retry_seconds)
    if path.startswith("/v2"):  # the Open Inference Protocol has a form of its own
        text, media_type = json.dumps({"error": str(error)}), "application/json"
    else:
        title = HTTPStatus(error.status).phrase
        fields = {"title": title, "status": error.status, "code": error.code, "detail": str(error)}
        text, media_type = json.dumps(fields), PROBLEM_MEDIA_TYPE
    return ChunksResponse([text.encode()], media_type, headers, error.status)
