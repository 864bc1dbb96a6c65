"""The routes that store, describe and delete programs."""

import re
from typing import Any

from fastapi import APIRouter, Request

from joulewire_protocol.errors import MediaTypeError
from joulewire_protocol.graph.whole import DIGEST_PATTERN
from joulewire_service.api import schema
from joulewire_service.api.negotiation import request_codec
from joulewire_service.api.runs import order_of, service_of, upload_of

router = APIRouter(prefix="/v1/programs")


@router.get("", summary="List the named programs")
async def list_programs(request: Request) -> dict[str, Any]:
    store = service_of(request).programs
    return {"programs": [store.describe(name) for name in store.names()], "damaged": store.damaged}


@router.get("/{name}", summary="Describe a program")
async def get_program(request: Request, name: str) -> dict[str, Any]:
    return service_of(request).programs.describe(name)


@router.put("/{name}", summary="Store a program", openapi_extra=schema.PUT_PROGRAM)
async def put_program(request: Request, name: str) -> dict[str, Any]:
    """The body is a saved program, an ONNX model, or JSON with a `graph`.

    A name outlives restarts, and storing again replaces. A program stored under its own digest is
    only cached, and may leave out the constants that the server already has.
    """
    if not re.fullmatch(DIGEST_PATTERN, name):
        service_of(request).programs.check_writable(name)
    content_type = request.headers.get("content-type", "")
    codec = "onnx" if content_type in schema.ONNX_MEDIA_TYPES else request_codec(content_type).name
    if codec not in ("bundle", "json", "onnx"):
        raise MediaTypeError(f"{codec} cannot hold a program; send a bundle, JSON or ONNX")
    with upload_of(request) as upload:
        order = order_of(request, codec, await upload.read())
        return {"name": name} | await service_of(request).upload(order, name)


@router.delete("/{name}", summary="Delete a program", status_code=204)
async def delete_program(request: Request, name: str) -> None:
    await service_of(request).programs.delete(name)
