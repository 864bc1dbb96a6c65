"""Puts the routes and the middleware together."""

import re
from functools import cache
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route

from joulewire_protocol.errors import JoulewireError, MethodError, NotFoundError, RequestError
from joulewire_service.server.http import openapi
from joulewire_service.server.http.middleware import Middleware, answer_error
from joulewire_service.server.http.request_reader import exchange_of
from joulewire_service.server.http.routes import (
    execute,
    jobs,
    model_control,
    open_inference,
    page,
    programs,
    status,
    tensors,
    usage,
    users,
)
from joulewire_service.server.service import Service

_DESCRIPTION = (
    "Runs a program on tensors, and answers with the outputs and the energy that they cost. "
    "If the server has a token, press **Authorize** first."
)
_ROUTERS = (
    *(execute.router, tensors.router, programs.router, status.router),
    *(jobs.router, users.router, usage.router, page.router),
    *(model_control.router, open_inference.router),  # /models/stats comes before /models/{name}
)
_ROUTES = [each for router in _ROUTERS for each in router.routes if isinstance(each, Route)]
_ANSWERED = (JoulewireError, HTTPException, RequestValidationError, Exception)


def create_app(service: Service) -> Middleware:
    app = FastAPI(
        title="joulewire",
        version=version("joulewire"),
        description=_DESCRIPTION,
        redoc_url=None,
        redirect_slashes=False,
        swagger_ui_oauth2_redirect_url=None,
        exception_handlers=dict.fromkeys(_ANSWERED, _on_error),
    )
    for router in _ROUTERS:
        app.include_router(router)
    generate = app.openapi
    app.openapi = cache(lambda: openapi.complete(generate()))  # type: ignore[method-assign]
    if app.user_middleware or any(each.dependencies for each in (app.router, *_ROUTERS)):
        raise AssertionError("a shortcut would skip these; put guards in `Middleware`")
    shortcuts = [
        each for each in _ROUTES if each.endpoint in (execute.execute, open_inference.infer)
    ]
    return Middleware(app, service, shortcuts)


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        raise error  # there is no one to answer
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        error = RequestError(f"option {first['loc'][-1]}: {first['msg']}")
    if not isinstance(error, HTTPException):
        return answer_error(exchange_of(request), error)
    exchange, path = exchange_of(request), request.scope["path"]
    asked = f"{request.method} {path!r:.200}"
    if error.status_code == 405:
        allowed = ", ".join(_methods_of(path)) or (error.headers or {})["Allow"]
        refusal = MethodError(f"{asked}: this route takes only {allowed}; see /docs")
        return answer_error(exchange, refusal, {"Allow": allowed})
    if error.status_code == 404 and (found := re.match(r"(/.+?)/v[12]/", path)):
        remedy = f"take {found[1]!r:.200} off the end of the URL that the client was given"
        return answer_error(exchange, NotFoundError(f"{asked}: there is no such route; {remedy}"))
    kind = NotFoundError if error.status_code == 404 else RequestError
    return answer_error(exchange, kind(f"{asked}: {error.detail}; see /docs"), error.headers)


def _methods_of(path: str) -> list[str]:
    """Starlette names only those of the first route that matches. FastAPI's own are not here."""
    matching = [route for route in _ROUTES if route.path_regex.match(path)]
    return sorted({method for route in matching for method in route.methods or ()})
