"""The routes that say who used how much energy, and what the server draws now."""

import csv
import io

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic_core import to_json

from joulewire_protocol.accounts import UsageQuery, UsageRow
from joulewire_service.server.accounts.power import STEP_SECONDS
from joulewire_service.server.http import openapi
from joulewire_service.server.http.negotiation import qualities_of
from joulewire_service.server.http.request_reader import exchange_of

router = APIRouter()


@router.get("/v1/usage", summary="Total the energy used", openapi_extra=openapi.USAGE)
async def usage(request: Request) -> Response:
    """One's own, or for the administrator everyone's. With `Accept: text/csv` it is a table."""
    exchange = exchange_of(request)
    query = UsageQuery.parse({name: value for name, value in request.query_params.items() if value})
    qualities = qualities_of(exchange.header(b"accept") or "*/*")
    rows = await exchange.service.accounts.usage(exchange.context.user, query)
    documents = [row.model_dump(exclude_unset=True) for row in rows]
    if qualities.get("text/csv", 0) <= qualities.get("application/json", 0):
        return Response(to_json({"rows": documents}), media_type="application/json")
    always = [name for name, field in UsageRow.model_fields.items() if field.is_required()]
    # No key starts a formula in a spreadsheet: a name starts with a letter or a digit.
    writer = csv.DictWriter(table := io.StringIO(), list(documents[0]) if rows else always)
    writer.writeheader()
    writer.writerows(documents)
    return Response(table.getvalue(), media_type="text/csv")


@router.get("/ui/status", include_in_schema=False)
async def page_status(request: Request) -> Response:
    exchange = exchange_of(request)
    service, user = exchange.service, exchange.context.user
    workers = [
        (worker, service.scheduler.busy_since(worker)) for worker in service.scheduler.workers
    ]
    power = service.accounts.power((w.node, w.ready.device, since) for w, since in workers)
    status = {"user": user.name, "admin": user.is_admin, "step_seconds": STEP_SECONDS}
    return Response(msgspec.json.encode(status | {"power": power}), media_type="application/json")
