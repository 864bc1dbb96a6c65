"""One HTTP request as routes see it: its context, its headers, and its body, read once."""

import asyncio
import time
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope

from joulewire_protocol.codecs.message import over_limit
from joulewire_service.pool.shared_memory import Buffer
from joulewire_service.server.http.connection import Connection, stalled
from joulewire_service.server.http.responses import CONNECTION, RESERVATION
from joulewire_service.server.service import Service
from joulewire_service.server.stores.users import NOBODY

_EXCHANGE = "joulewire.exchange"  # the scope's key


class Exchange:
    def __init__(self, service: Service, scope: Scope, receive: Receive) -> None:
        self.service, self.scope, self._receive = service, scope, receive
        self.context = service.new_context(NOBODY)
        self.error_code = "-"  # for the log
        self.client_left = False
        self._headers: dict[bytes, bytes] = dict(scope["headers"])
        self._connection: Connection | None = scope.get(CONNECTION)
        self._task: asyncio.Task[Any] | None = None
        scope[_EXCHANGE], scope[RESERVATION] = self, self.context.reservation

    def header(self, name: bytes) -> str | None:
        value = self._headers.get(name)
        return None if value is None else value.decode("latin-1")

    @property
    def is_sdk(self) -> bool:
        """Whether it names itself as the SDK, which the first release's does not."""
        return self._headers.get(b"user-agent", b"").startswith(b"joulewire/")

    async def read_body(self, *, needs_worker: bool = True) -> Buffer:
        """From then on, a client that leaves cancels the route."""
        if needs_worker:
            self.service.scheduler.admit(self.context.user)  # before the body is sent in vain
        declared = self._headers.get(b"content-length")
        body = await (self._read_chunked() if declared is None else self._read(int(declared)))
        self.context.body_read = time.monotonic()
        if self._connection:
            if self._connection.lost:
                raise ClientDisconnect
            self._task, self._connection.on_loss = asyncio.current_task(), self._on_loss
        return body

    def stop_watching_client(self) -> None:
        if self._task and self._connection:
            self._task = self._connection.on_loss = None

    def close(self) -> None:
        self.stop_watching_client()
        self.context.reservation.release()
        del self.scope[_EXCHANGE]  # or the two would wait for a garbage collection

    async def _read(self, size: int) -> Buffer:
        self._reserve(size)
        body, connection = self.service.memory.allocate(size), self._connection
        if size and connection and (filled := connection.read_into(self.scope, body.data)):
            uploads, reservation = self.service.budget.uploads, self.context.reservation
            uploads[reservation] = connection.cut_upload_if_slow
            try:
                if not await filled:
                    raise ClientDisconnect
            finally:
                del uploads[reservation]
            return body
        end, more = 0, True
        while more:
            chunk, more = await self._next_chunk()
            body.data[end : end + len(chunk)] = chunk
            end += len(chunk)
        if end != size:  # the rest of the buffer is another request's
            raise ClientDisconnect
        return body

    async def _read_chunked(self) -> Buffer:
        gathered, more = bytearray(), True
        while more:
            chunk, more = await self._next_chunk()
            self._reserve(len(gathered) + len(chunk))
            gathered += chunk
        body = self.service.memory.allocate(len(gathered))
        body.data[:] = gathered
        return body

    async def _next_chunk(self) -> tuple[bytes, bool]:
        stall_seconds = self.service.settings.stall_seconds
        try:
            async with asyncio.timeout(stall_seconds):
                message = await self._receive()
        except TimeoutError:
            raise stalled(stall_seconds) from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        return message.get("body", b""), message.get("more_body", False)

    def _reserve(self, size: int) -> None:
        if size > (limit := self.service.settings.max_body_bytes):
            raise over_limit("the body's size", size, "max_body_bytes", limit)
        self.context.reservation.grow_body(size)

    def _on_loss(self) -> None:
        if self._task:
            self.client_left = True
            self._task.cancel()


def exchange_of(request: Request) -> Exchange:
    exchange: Exchange = request.scope[_EXCHANGE]
    return exchange
