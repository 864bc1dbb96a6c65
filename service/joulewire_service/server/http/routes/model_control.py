"""Triton's additions to the Open Inference Protocol: its model repository, and statistics."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ValidationError

from joulewire_protocol.errors import PayloadError, RequestError, UnsupportedError
from joulewire_service.server.http import openapi
from joulewire_service.server.http.request_reader import Exchange, exchange_of
from joulewire_service.server.http.routes.open_inference import describe, model_of, versions_of

router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])
_MAX_CONTROL_BYTES = 32 * 1024
_NO_OVERRIDES = (
    "a model's configuration and files come only from the server's --models; change them there, "
    "and load it without parameters"
)


class _Control(BaseModel):
    ready: bool | None = None
    parameters: dict[str, Any] | None = None


async def _control(request: Request) -> _Control:
    body = (await exchange_of(request).read_body(needs_worker=False)).data
    if len(body) > _MAX_CONTROL_BYTES:
        raise UnsupportedError(_NO_OVERRIDES)
    try:
        return _Control.model_validate_json(bytes(body).strip() or b"{}")
    except ValidationError as error:
        raise PayloadError(f"the body is not valid: {error.errors()[0]['msg']:.200}") from None


@router.post("/repository/index", summary="List the models")
async def index(request: Request) -> list[dict[str, str]]:
    exchange = exchange_of(request)
    service, only_ready = exchange.service, (await _control(request)).ready
    on_disk = {} if only_ready or not service.models else await service.models.names()
    served = service.programs.names()
    reasons = {name: service.programs.unavailable.get(name, "it is not loaded") for name in on_disk}
    return [
        {"name": name, "version": model.version, "state": "READY"}
        for name in served
        for model in versions_of(exchange, name)
    ] + [
        {"name": name, "state": "UNAVAILABLE", "reason": reason}
        for name, reason in reasons.items()
        if name not in served
    ]


@router.post(
    "/repository/models/{name}/load",
    summary="Load a model, or load it again",
    response_class=Response,
)
async def load(request: Request, name: str) -> Response:
    """Answers once the model is warm. Until then, and if it fails, the earlier one is served."""
    service, user = exchange_of(request).service, exchange_of(request).context.user
    user.require_admin("load a model")
    if (await _control(request)).parameters:
        raise UnsupportedError(_NO_OVERRIDES)
    # Shielded: a client that tires of waiting still wants the model.
    if service.models is None or not await asyncio.shield(service.models.load(name)):
        if service.programs.is_mounted(name):
            raise RequestError(f"{name} is gone from the server's --models; unload it")
        service.programs.get(user, name)  # a registered program is always loaded
    return Response()


@router.post(
    "/repository/models/{name}/unload", summary="Stop serving a model", response_class=Response
)
async def unload(request: Request, name: str) -> Response:
    service, user = exchange_of(request).service, exchange_of(request).context.user
    user.require_admin("unload a model")
    await _control(request)
    if not (service.models and await service.models.unload(name)):
        service.programs.get(user, name)
        raise RequestError(
            f"{name} is not from the server's --models; delete a registered program with "
            "client.unregister or DELETE /v1/programs/NAME"
        )
    return Response()


@router.get("/models/stats", summary="Every model's statistics")
async def all_statistics(request: Request) -> dict[str, Any]:
    exchange = exchange_of(request)
    if "stats" in (
        names := exchange.service.programs.names()
    ):  # then this is that program's own route
        return describe(exchange, versions_of(exchange, "stats")[-1])
    return _statistics(exchange, names)


async def statistics(request: Request) -> dict[str, Any]:
    name, version = model_of(request).name, request.path_params.get("version")
    return _statistics(exchange_of(request), [name], version)


def _statistics(exchange: Exchange, names: list[str], version: str | None = None) -> dict[str, Any]:
    return {
        "model_stats": [
            {"name": name, "version": model.version}
            | exchange.service.statistics(model.program).document()
            for name in names
            for model in versions_of(exchange, name)
            if version in (None, model.version)
        ]
    }


for _model in ("/models/{name}", "/models/{name}/versions/{version}"):
    _path = openapi.path_parameters(_model)
    router.get(f"{_model}/stats", summary="Its statistics", openapi_extra=_path)(statistics)
