"""Drives the SDK's calls over a pool of connections. Threads and forked processes may share it."""

import os
import ssl
from collections.abc import Callable
from contextlib import closing
from typing import cast

from joulewire._http.connection import Connection
from joulewire._http.direct import DirectConnection
from joulewire._http.endpoint import Endpoint
from joulewire._http.errors import network_error
from joulewire._http.messages import Reply, Request, Steps, Value
from joulewire._http.waiting import CancelToken, Waiter
from joulewire_protocol.buffers import PrivatePool
from joulewire_protocol.errors import ConnectError

_MAX_IDLE_CONNECTIONS = 64
_MAX_IDLE_BUFFER_BYTES = 2**30
_NEVER_CANCELLED = CancelToken()
_HEALTH_CHECK = Request("GET", "/health/live")


def run_steps(
    steps: Steps[Value],
    perform: Callable[[Request | float], Reply | ConnectError | None],
    reply: Reply | ConnectError | None = None,
) -> Value:
    """`reply` is to the last step, if the steps have begun."""
    try:
        while True:
            try:
                step = steps.send(reply)
            except StopIteration as stop:
                return cast(Value, stop.value)
            reply = perform(step)
    finally:
        steps.close()  # so that a call that has failed undoes its changes now


class Transport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._buffers = PrivatePool(_MAX_IDLE_BUFFER_BYTES)
        self._idle: list[Connection] = []  # no lock, since a fork could copy it while it is held

    def drive(
        self,
        steps: Steps[Value],
        cancel: CancelToken = _NEVER_CANCELLED,
        reply: Reply | ConnectError | None = None,
    ) -> Value:
        def perform(step: Request | float) -> Reply | ConnectError | None:
            if isinstance(step, Request):
                return self.send(step, cancel)
            cancel.sleep(step)
            return None

        return run_steps(steps, perform, reply)

    def send(self, request: Request, cancel: CancelToken) -> Reply | ConnectError:
        """If the connection breaks, as an idle one may have, the request is sent once more.

        That is safe: jobs are pure, and a request that makes tensors has an `Idempotency-Key`.
        """
        waiter = Waiter(request.timeout_seconds, cancel, self._responds)
        try:
            try:
                return self._exchange(self._take_idle() or self._new_connection(), request, waiter)
            except (ConnectionError, ssl.SSLEOFError):
                return self._exchange(self._new_connection(), request, waiter)
        except (OSError, ValueError) as error:
            proxy = self._endpoint.proxy
            server, via = str(self._endpoint.base), str(proxy.url) if proxy else None
            failure = network_error(error, server, via)
            if request.returns_failure:
                return failure
            raise failure from error

    def close(self) -> None:
        while connection := self._take_idle():
            connection.close()
        self._buffers.close()

    def _exchange(self, connection: Connection, request: Request, waiter: Waiter) -> Reply:
        try:
            waiter.cancel.check()
            reply = connection.exchange(request, waiter)
        except BaseException:  # Ctrl-C too: the server ends a job whose client has left
            connection.close()
            raise
        if connection.reusable and len(self._idle) < _MAX_IDLE_CONNECTIONS:
            self._idle.append(connection)
        else:
            connection.close()
        return reply

    def _take_idle(self) -> Connection | None:
        try:
            while (connection := self._idle.pop()).pid != os.getpid():
                connection.close()  # inherited through a fork, and still the parent's to use
        except IndexError:
            return None
        return connection

    def _new_connection(self) -> Connection:
        if self._endpoint.proxy is None:
            return DirectConnection(self._endpoint, self._buffers.allocate)
        from joulewire._http.proxied import ProxiedConnection  # httpcore is slow to import

        return ProxiedConnection(self._endpoint, self._buffers.allocate)

    def _responds(self, timeout_seconds: float, cancel: CancelToken) -> bool:
        """Only silence counts against a server: one that is shutting down refuses connections,
        but still finishes its jobs.
        """
        with closing(self._new_connection()) as connection:
            try:
                connection.exchange(_HEALTH_CHECK, Waiter(timeout_seconds, cancel))
            except (OSError, ValueError) as error:
                return not isinstance(error, TimeoutError)
        return True
