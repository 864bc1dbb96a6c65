"""The ASGI layer that every request passes: access, errors, clean-up, log line and metrics."""

import asyncio
import logging
import re
import time
from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from joulewire_protocol.errors import (
    AuthenticationError,
    ForbiddenError,
    JoulewireError,
    PayloadError,
)
from joulewire_service.server import telemetry
from joulewire_service.server.http.request_reader import Exchange
from joulewire_service.server.http.responses import problem
from joulewire_service.server.service import Service
from joulewire_service.settings import is_loopback

log = logging.getLogger(__name__)

_PAGE = {"/ui", "/ui/page.js", "/ui/charts.js", "/ui/page.css"}
OPEN_PATHS = frozenset({"/health/live", "/health/ready", "/docs", "/openapi.json", *_PAGE})


class Middleware:
    """Every guard is here, so a route has the same ones whether or not it takes a shortcut.

    `shortcuts` are POST routes of `app` that skip its routing, which costs a third of a small call.
    """

    def __init__(
        self,
        app: ASGIApp,
        service: Service,
        shortcuts: Sequence[Route],
    ) -> None:
        self.app, self._service, self._shortcuts = app, service, shortcuts
        self._needs_token = service.settings.token is not None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self._service, scope, receive)
        context, path, method = exchange.context, scope["path"], scope["method"]
        shortcut = self._find_shortcut(scope) if method == "POST" else None
        status = telemetry.CLIENT_LEFT

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if "status" in message:
                status = message["status"]
                message["headers"].append((b"joulewire-request-id", context.id.encode()))
                exchange.stop_watching_client()
            await send(message)

        try:
            self._check_access(exchange, path)
            responder = await shortcut.endpoint(Request(scope, receive)) if shortcut else self.app
            await responder(scope, receive, send_with_id)
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if not exchange.client_left or task is None or task.uncancel():
                raise
        except Exception as error:
            if status == telemetry.CLIENT_LEFT:
                await answer_error(exchange, error)(scope, receive, send_with_id)
        finally:
            exchange.close()
        route = path if path in OPEN_PATHS else getattr(scope.get("route"), "path", "other")
        seconds, code = time.monotonic() - context.started, exchange.error_code
        telemetry.record_request(context, method, path, route, status, code, seconds)

    def _find_shortcut(self, scope: Scope) -> Route | None:
        for route in self._shortcuts:
            if found := route.path_regex.fullmatch(scope["path"]):
                scope["route"], scope["path_params"] = route, found.groupdict()
                return route
        return None

    def _check_access(self, exchange: Exchange, path: str) -> None:
        if not self._needs_token:
            _require_local_caller(exchange)
            exchange.context.user = self._service.users.admin
        elif path not in OPEN_PATHS:
            scheme, _, token = (exchange.header(b"authorization") or "").partition(" ")
            user = self._service.users.find(token.strip())
            if user is None or scheme.lower() != "bearer":
                fault = "wrong, or its user was removed" if token else "missing"
                raise AuthenticationError(
                    f"the token is {fault}: send the header 'Authorization: Bearer TOKEN', or "
                    "give the SDK token= or JOULEWIRE_TOKEN"
                )
            exchange.context.user = user


def _require_local_caller(exchange: Exchange) -> None:
    """A web page can reach loopback too, but its browser then names the page's own host."""
    host, origin = (exchange.header(b"host") or "localhost"), exchange.header(b"origin")
    try:
        local = is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        local = False
    if not local or origin not in (None, f"http://{host}", f"https://{host}"):
        raise ForbiddenError(
            "a server without a token answers only to localhost, and not to other sites' pages; "
            "call it as localhost or 127.0.0.1, or start it with JOULEWIRE_TOKEN"
        )


def answer_error(
    exchange: Exchange, error: Exception, headers: Mapping[str, str] | None = None
) -> Response:
    """Only our own errors are quoted; any other could hold a path."""
    if not isinstance(error, JoulewireError):
        log.error("request %s failed", exchange.context.id, exc_info=error)
        error = JoulewireError(
            f"the server failed unexpectedly; its log has the cause, under {exchange.context.id}"
        )
    elif isinstance(error, PayloadError) and _is_binary_from_curl(exchange):
        error = type(error)(
            f"{error} (curl's -d drops bytes from a binary file: use --data-binary @FILE)"
        )
    exchange.error_code = error.code
    return problem(error, exchange.scope["path"], headers)


def _is_binary_from_curl(exchange: Exchange) -> bool:
    agent, media_type = exchange.header(b"user-agent"), exchange.header(b"content-type")
    is_binary = re.match(r"application/(vnd\.|x-npy|octet-stream)", media_type or "")
    return bool(is_binary and agent and agent.startswith("curl/"))
