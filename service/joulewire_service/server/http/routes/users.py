"""The administrator's routes, which add, list and remove users."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic_core import from_json

from joulewire_protocol.accounts import UserLimits
from joulewire_protocol.errors import PayloadError
from joulewire_service.server.http import openapi
from joulewire_service.server.http.request_reader import Exchange, exchange_of

router = APIRouter(prefix="/v1/users")
_MAX_BODY_BYTES = 4096


def _as_admin(request: Request) -> Exchange:
    exchange = exchange_of(request)
    exchange.context.user.require_admin("manage users")
    return exchange


@router.get("", summary="List the users")
async def list_users(request: Request) -> dict[str, Any]:
    users = _as_admin(request).service.users.listing()
    return {"users": [{"name": user.name, **user.limits.model_dump()} for user in users]}


@router.put("/{name}", summary="Add a user, or set their limits", openapi_extra=openapi.PUT_USER)
async def put_user(request: Request, name: str) -> Response:
    """A new user's token is in the answer, and is never shown again.

    The limits are in a JSON body or in the query. One that is left out is lifted.
    """
    exchange = _as_admin(request)
    body = (await exchange.read_body(needs_worker=False)).data
    limits = UserLimits.parse({**request.query_params, **_document(body)})
    only_new = exchange.header(b"if-none-match") == "*"
    # Shielded: a disconnect must not leave the disk and the users in memory out of sync.
    token = await asyncio.shield(exchange.service.users.put(name, limits, only_new=only_new))
    document = {"name": name, **({"token": token} if token else {}), **limits.model_dump()}
    return JSONResponse(document, 201 if token else 200, {"Cache-Control": "no-store"})


@router.delete("/{name}", summary="Remove a user", status_code=204)
async def delete_user(request: Request, name: str) -> None:
    """Their token, jobs and tensors go at once. Their named programs and their usage stay."""
    await _as_admin(request).service.remove_user(name)


def _document(body: memoryview) -> dict[str, Any]:
    try:
        document = len(body) <= _MAX_BODY_BYTES and from_json(bytes(body).strip() or b"{}")
    except ValueError:
        document = None
    if not isinstance(document, dict):
        raise PayloadError('the body must be empty, or JSON such as {"max_queued_jobs": 10}')
    return document
