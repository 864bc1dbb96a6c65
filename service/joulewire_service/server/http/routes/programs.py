"""The routes that store, describe and delete programs."""

import re
from typing import Any

import msgspec
from fastapi import APIRouter, Request

from joulewire_protocol.codecs import BY_NAME
from joulewire_protocol.errors import MediaTypeError
from joulewire_protocol.graph.graph import DIGEST_PATTERN
from joulewire_protocol.options import RegisterOptions
from joulewire_service.messages.config import BUILT_INS
from joulewire_service.messages.results import Description
from joulewire_service.server.http import openapi
from joulewire_service.server.http.request_reader import Exchange, exchange_of

router = APIRouter(prefix="/v1/programs")
_CODECS = {codec.media_type: name for name, codec in BY_NAME.items() if codec.has_fields}
_CODECS |= dict.fromkeys(openapi.ONNX_MEDIA_TYPES, "onnx")


@router.get("", summary="List the named programs")
async def list_programs(request: Request) -> dict[str, Any]:
    exchange = exchange_of(request)
    store = exchange.service.programs
    return {
        "programs": [_describe(exchange, name) for name in store.names()],
        "damaged": [each._asdict() for each in store.damaged],
    }


@router.get("/{name}", summary="Describe a program")
async def get_program(request: Request, name: str) -> dict[str, Any]:
    return _describe(exchange_of(request), name)


@router.put("/{name}", summary="Store a program", openapi_extra=openapi.PUT_PROGRAM)
async def put_program(
    request: Request, name: str, timeout: float | None = None, max_batch_size: int | None = None
) -> dict[str, Any]:
    """The body is a saved program, an ONNX model, or JSON with a `graph`.

    A name outlives restarts, and storing again replaces. A program stored under its own digest is
    only cached, and may leave out the constants that the server already has. `max_batch_size`
    declares that rows along axis 0 are independent, so that calls may share a run.
    """
    exchange = exchange_of(request)
    service, if_match = exchange.service, exchange.header(b"if-match")
    options = RegisterOptions.parse({"timeout": timeout, "max_batch_size": max_batch_size})
    exchange.context.set_timeout(options.timeout)
    if not re.fullmatch(DIGEST_PATTERN, name):
        service.programs.check_writable(exchange.context.user, name, if_match)
    media_type = (exchange.header(b"content-type") or "").partition(";")[0].strip().lower()
    if media_type not in _CODECS:
        given = f"is {media_type!r:.100}" if media_type else "is missing"
        raise MediaTypeError(
            f"Content-Type {given}; send a saved program as {BY_NAME['bundle'].media_type}, "
            "a graph as application/json, or an ONNX model as application/vnd.onnx"
        )
    codec, body = _CODECS[media_type], await exchange.read_body()
    context, max_rows = exchange.context, options.max_batch_size
    return _document(name, await service.upload(context, name, codec, body, if_match, max_rows))


@router.delete("/{name}", summary="Delete a program", status_code=204)
async def delete_program(request: Request, name: str) -> None:
    exchange = exchange_of(request)
    await exchange.service.programs.delete(
        exchange.context.user, name, exchange.header(b"if-match")
    )


def _describe(exchange: Exchange, name: str) -> dict[str, Any]:
    program = exchange.service.programs.get(exchange.context.user, name)
    if program:
        return _document(name, program.description)
    summary, inputs, outputs = BUILT_INS[name]
    ports = {} if inputs is None else {"inputs": inputs, "outputs": outputs}
    return {"name": name, "summary": summary, **msgspec.to_builtins(ports)}


def _document(name: str, description: Description) -> dict[str, Any]:
    return {"name": name, **msgspec.to_builtins(description)}
