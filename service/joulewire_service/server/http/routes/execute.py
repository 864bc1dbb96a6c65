"""The routes that run a program, and that profile it."""

import re
from collections.abc import Hashable
from functools import partial

from fastapi import APIRouter, Request, Response

from joulewire_protocol.codecs import BY_NAME
from joulewire_protocol.errors import JoulewireError, RequestError
from joulewire_protocol.options import (
    CALLS_HEADER,
    RELEASE_HEADER,
    RETURN_HEADER,
    ProfileOptions,
    RunOptions,
)
from joulewire_service.messages.tasks import CodecReply, KeepReply
from joulewire_service.pool.shared_memory import Buffer
from joulewire_service.server.grouping import MAX_CALLS
from joulewire_service.server.http import openapi
from joulewire_service.server.http.idempotency_keys import once_per_key
from joulewire_service.server.http.negotiation import parse_query, request_codec
from joulewire_service.server.http.request_reader import Exchange, exchange_of
from joulewire_service.server.http.responses import ChunksResponse, problem
from joulewire_service.server.http.run_replies import codec_for_reply, reply_in
from joulewire_service.server.requests import Body, ReplyForm, RunRequest

router = APIRouter(prefix="/v1")
_JSON, _BUNDLE = BY_NAME["json"], BY_NAME["bundle"]
_RETURN, _RELEASE, _CALLS = (
    each.lower().encode() for each in (RETURN_HEADER, RELEASE_HEADER, CALLS_HEADER)
)
_MAX_GROUPED_REPLY_BYTES = 2**15


@router.post("/execute", summary="Run a program", openapi_extra=openapi.EXECUTE)
async def execute(request: Request) -> Response:
    """Send tensors in any codec; the reply is in the same one, unless `Accept` names another.

    Name the program in the URL, or put a `graph` in a bundle or JSON body. Bundle and JSON replies
    hold the report; the others carry it in the `Joulewire-Report` header, without its lists.
    """
    exchange = exchange_of(request)
    service, context = exchange.service, exchange.context
    if count := exchange.header(_CALLS):
        return await _execute_each(exchange, count)
    run, form, _ = await read_run(exchange)
    if not form.kept:
        return reply_in(await service.run(context, run), form)
    attempt = partial(service.run, context, run)
    return reply_in(await once_per_key(exchange, identity_of(run), run.body, attempt), form)


async def _execute_each(exchange: Exchange, text: str) -> Response:
    service, context = exchange.service, exchange.context
    run, form, _ = await read_run(exchange)
    count, data = int(text) if re.fullmatch("[0-9]{1,3}", text) else 0, run.body.buffer.data
    plain = run.body.codec == form.codec.name == "bundle" and run.program.name and not form.kept
    if not (plain and 0 < count <= MAX_CALLS and data and len(data) % count == 0):
        raise RequestError(
            f"{CALLS_HEADER} counts up to {MAX_CALLS} bundles of one size, for a ?program= without "
            "keep; leave it out for a single call"
        )
    if count == 1:
        reply = reply_in(await service.run(context, run), form)
        small = reply.size <= _MAX_GROUPED_REPLY_BYTES
        reply.raw_headers.append(
            (_CALLS, b"%d" % (service.most_calls(context.user, run) if small else 1))
        )
        return reply
    size, limits = len(data) // count, service.codec_limits
    # Each is copied, since a worker is lent a shared block only from its start.
    parts = (Buffer.of(bytes(data[start : start + size])) for start in range(0, len(data), size))
    runs = [RunRequest(run.program, Body.parse("bundle", part, limits), *run[2:]) for part in parts]
    chunks: list[bytes | memoryview] = []
    endings = []
    for ending in await service.run_each(context, runs):
        own = problem(ending, "") if isinstance(ending, JoulewireError) else reply_in(ending, form)
        chunks += own.chunks
        endings.append(f"{own.status_code}:{own.size}")
    return ChunksResponse(
        [b"".join(chunks)], "application/octet-stream", {CALLS_HEADER: ",".join(endings)}
    )


async def read_run(exchange: Exchange, memo_bytes: int = 0) -> tuple[RunRequest, ReplyForm, bytes]:
    """The run that a request asks for, the form of its reply, and the memo that ends its body."""
    service, context = exchange.service, exchange.context
    name, options = parse_query(exchange.scope["query_string"], RunOptions)
    if unused := exchange.header(_RELEASE):
        service.tensors.release(context.user, (each.strip() for each in unused.split(",")))
    codec = request_codec(exchange.header(b"content-type"))
    reply = codec_for_reply(exchange, codec, keep=options.keep)
    program = service.resolve(context.user, name, exchange.header(b"if-match"))
    context.set_timeout(options.timeout)
    buffer, memo = await exchange.read_body(), b""
    if memo_bytes:
        memo = bytes(buffer.data[-memo_bytes:])
        buffer = buffer._replace(data=buffer.data[:-memo_bytes])
    body = Body.parse(codec.name, buffer, service.codec_limits)
    names, numbered, offers = program.output_names(), _numbered_sources(exchange), exchange.is_sdk
    mask = _returned_mask(exchange) if options.keep and reply is _BUNDLE else 0
    wanted = KeepReply() if options.keep else CodecReply(reply.name, names)
    run = RunRequest(program, body, options, wanted, numbered, mask, offers)
    return run, ReplyForm(reply, options.keep, names), memo


def identity_of(run: RunRequest) -> Hashable:
    """What a resent request has in common with the first, besides its body."""
    return run.program.name, run.returned_mask, run.options.model_copy(update={"timeout": None})


@router.post("/profile", summary="Find the cheapest right answer", openapi_extra=openapi.PROFILE)
async def profile(request: Request) -> Response:
    """Takes what `/v1/execute` takes, and measures the program on each executor and precision."""
    exchange = exchange_of(request)
    service, context = exchange.service, exchange.context
    name, options = parse_query(exchange.scope["query_string"], ProfileOptions)
    codec = request_codec(exchange.header(b"content-type"))
    program = service.resolve(context.user, name, exchange.header(b"if-match"))
    context.set_timeout(options.timeout)
    body, numbered = Body(codec.name, await exchange.read_body()), _numbered_sources(exchange)
    measured = await service.profile(
        context,
        program,
        body,
        options,
        numbered_sources=numbered,
        offers_onnxruntime=exchange.is_sdk,
    )
    return ChunksResponse([measured], _JSON.media_type)


def _returned_mask(exchange: Exchange) -> int:
    mask = exchange.header(_RETURN) or "0"
    if not re.fullmatch("[0-9a-fA-F]+", mask):
        raise RequestError(f"{RETURN_HEADER} must be a hexadecimal mask: 5 is outputs 0 and 2")
    return int(mask, 16)


def _numbered_sources(exchange: Exchange) -> bool:
    return exchange.header(b"joulewire-sources") == "numbered"
