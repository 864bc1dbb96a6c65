"""The routes that store, list, read and delete resident tensors."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse
from pydantic_core import to_json

from joulewire_protocol.codecs import BY_NAME, bundle
from joulewire_protocol.codecs.layout import Layout
from joulewire_protocol.errors import RequestError
from joulewire_protocol.options import RELEASE_HEADER, RunOptions
from joulewire_service.messages.tasks import CodecReply
from joulewire_service.pool.shared_memory import Buffer
from joulewire_service.server.http import openapi
from joulewire_service.server.http.idempotency_keys import once_per_key
from joulewire_service.server.http.negotiation import reply_codec, request_codec
from joulewire_service.server.http.request_reader import exchange_of
from joulewire_service.server.http.responses import ChunksResponse
from joulewire_service.server.http.run_replies import (
    codec_for_reply,
    kept_reply,
    resident_entry,
    run_reply,
)
from joulewire_service.server.requests import Body, RunRequest
from joulewire_service.server.service import IDENTITY

router = APIRouter(prefix="/v1")
_JSON, _BUNDLE = BY_NAME["json"], BY_NAME["bundle"]
_RELEASE = RELEASE_HEADER.lower().encode()
_ON_THE_REFERENCE = RunOptions(executor="reference")


@router.post("/tensors", summary="Make tensors resident", openapi_extra=openapi.PUT_TENSORS)
async def put_tensors(request: Request) -> Response:
    """Keeps each tensor on the server, and answers with ids to use as `{"id": ...}` inputs."""
    exchange = exchange_of(request)
    service, codec = exchange.service, request_codec(exchange.header(b"content-type"))
    reply = codec_for_reply(exchange, codec, keep=True)
    buffer = await exchange.read_body(needs_worker=False)
    body = Body.parse(codec.name, buffer, service.codec_limits)
    put = partial(service.put, exchange.context, body)
    return kept_reply(await once_per_key(exchange, "put", body, put), reply)


@router.get("/tensors", summary="List one's resident tensors")
async def list_tensors(request: Request) -> Response:
    """Each one's id, dtype and shape, the longest unused first. This is not a use of them."""
    exchange = exchange_of(request)
    listing = exchange.service.tensors.listing(exchange.context.user)
    return ChunksResponse(
        [to_json({"tensors": list(map(resident_entry, listing))})], _JSON.media_type
    )


@router.get("/tensors/{id}", summary="Read a resident tensor", openapi_extra=openapi.GET_TENSOR)
async def get_tensor(request: Request, id: str, data: bool = True) -> Response:
    """Answers in the codec that `Accept` names, or else in JSON.

    With `data=false`, the answer is JSON with only the tensor's id, dtype and shape.
    """
    exchange = exchange_of(request)
    service = exchange.service
    stored = service.tensors.get(exchange.context.user, id)
    if not data:
        return JSONResponse({"outputs": [resident_entry(stored.info)]})
    reply = reply_codec(exchange.header(b"accept"), _JSON)
    if reply is _BUNDLE:
        slot = bundle.Slot(stored.info.type.dtype, Layout.row_major(stored.info.shape), 0)
        header = bundle.encode_header([slot.document()], {})
        return ChunksResponse([header, stored.buffer.data], reply.media_type)
    await exchange.read_body()  # nothing, but from then on a client that leaves is noticed
    naming = Buffer.of(bundle.encode_header([{"id": id}], {}))
    body, options = Body.parse("bundle", naming, service.codec_limits), _ON_THE_REFERENCE
    run = RunRequest(IDENTITY, body, options, CodecReply(reply.name))
    return run_reply(await service.run(exchange.context, run), reply)


@router.delete("/tensors/{id}", summary="Delete a resident tensor", status_code=204)
async def delete_tensor(request: Request, id: str) -> None:
    exchange = exchange_of(request)
    exchange.service.tensors.delete(exchange.context.user, id)


@router.delete("/tensors", summary="Delete several resident tensors", status_code=204)
async def delete_tensors(request: Request, key: Annotated[tuple[str, ...], Query()] = ()) -> None:
    """Deletes those that exist of the ids in the header `Joulewire-Release`, between commas.

    Each `key` is an `Idempotency-Key`: what its request has stored, or will store, is deleted too.
    """
    exchange = exchange_of(request)
    if not ((ids := exchange.header(_RELEASE) or "") or key):
        raise RequestError(
            f"no tensor is named: use /v1/tensors/ID, list ids in the header {RELEASE_HEADER}, "
            "or give a request's Idempotency-Key as ?key="
        )
    for each in key:
        exchange.service.idempotency.revoke(exchange.context.user, each)
    exchange.service.tensors.release(
        exchange.context.user, (each.strip() for each in ids.split(","))
    )
