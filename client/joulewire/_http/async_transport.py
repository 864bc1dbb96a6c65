"""Drives an `AsyncClient`'s calls. Requests are sent on threads, so no copy blocks the loop."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from typing import cast

from joulewire._http.endpoint import Endpoint
from joulewire._http.messages import Reply, Request, Steps, Value
from joulewire._http.transport import Transport
from joulewire._http.waiting import CancelToken
from joulewire_protocol.errors import ConnectError, RequestError


class AsyncTransport:
    MAX_IN_FLIGHT = 100

    def __init__(self, endpoint: Endpoint) -> None:
        self.blocking = Transport(endpoint)
        self.closing = CancelToken()  # the parent of every request's token
        self._pools: dict[int, ThreadPoolExecutor] = {}  # by process, as a fork copies no threads

    async def drive(self, steps: Steps[Value]) -> Value:
        reply = None
        try:
            while True:
                try:
                    step = steps.send(reply)
                except StopIteration as stop:
                    return cast(Value, stop.value)
                if isinstance(step, Request):
                    reply = await self._send(step)
                else:
                    await asyncio.sleep(step)
        finally:
            steps.close()

    def check_open(self) -> None:
        if self.closing.cancelled:
            raise RequestError("this client has been closed; make another")

    def close(self) -> None:
        self.closing.cancelled = True
        self._threads().shutdown(wait=False)
        self.blocking.close()

    async def _send(self, request: Request) -> Reply | ConnectError:
        self.check_open()
        cancel = CancelToken(self.closing)
        try:
            future = self._threads().submit(self.blocking.send, request, cancel)
            return await asyncio.wrap_future(future)
        finally:
            cancel.cancelled = True

    def _threads(self) -> ThreadPoolExecutor:
        if (pid := os.getpid()) not in self._pools:
            self._pools = {pid: ThreadPoolExecutor(self.MAX_IN_FLIGHT, "joulewire")}
        return self._pools[pid]
