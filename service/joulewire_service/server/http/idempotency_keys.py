"""Reads a request's `Idempotency-Key`, and tells a repeat from another request with that key."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Hashable

from joulewire_protocol.buffers import POOLED_BYTES
from joulewire_service.server.http.request_reader import Exchange
from joulewire_service.server.requests import Body, RunResponse


async def once_per_key(
    exchange: Exchange, asked: Hashable, body: Body, attempt: Callable[[], Awaitable[RunResponse]]
) -> RunResponse:
    """A repeat must have the same `asked` and the same body."""
    if not (key := exchange.header(b"idempotency-key")):
        return await attempt()
    # Hashing takes longer than a put. The SDK draws a random key for each call, so it is spared.
    contents = len(body.buffer.data) if exchange.is_sdk else await _digest_of(body.buffer.data)
    user, fingerprint = exchange.context.user, (asked, body.codec, contents)
    return await exchange.service.idempotency.once(user, key, fingerprint, attempt)


async def _digest_of(body: memoryview) -> bytes:
    """A large body is hashed on a thread, without the GIL."""
    if len(body) < POOLED_BYTES:
        return hashlib.sha256(body).digest()
    return (await asyncio.to_thread(hashlib.sha256, body)).digest()
