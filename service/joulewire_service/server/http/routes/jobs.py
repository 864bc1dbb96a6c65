"""The routes that submit a job to fetch later, and that list and cancel any job."""

import re

from fastapi import APIRouter, Request, Response
from pydantic_core import to_json

from joulewire_protocol.errors import RequestError
from joulewire_protocol.options import MAX_MEMO_BYTES, MEMO_HEADER
from joulewire_service.server.http import openapi
from joulewire_service.server.http.idempotency_keys import once_per_key
from joulewire_service.server.http.request_reader import Exchange, exchange_of
from joulewire_service.server.http.routes.execute import identity_of, read_run
from joulewire_service.server.http.run_replies import reply_in
from joulewire_service.server.requests import RunResponse

router = APIRouter(prefix="/v1/jobs")
_JSON = "application/json"


@router.post("", summary="Submit a job", status_code=202, openapi_extra=openapi.SUBMIT)
async def submit(request: Request) -> Response:
    """Takes what `/v1/execute` takes, and answers at once with the job's `id`.

    Without a `timeout`, the job waits for as long as it takes, and may then run for the longest
    time that the server allows.
    """
    exchange = exchange_of(request)
    run, form, memo = await read_run(exchange, _memo_bytes(exchange))

    async def attempt() -> RunResponse:
        return RunResponse(
            to_json(await exchange.service.submit(exchange.context, run, form, memo))
        )

    response = await once_per_key(exchange, ("submit", identity_of(run)), run.body, attempt)
    return Response(response.report, 202, media_type=_JSON)


@router.get("", summary="List the jobs")
async def list_jobs(request: Request) -> Response:
    """One's own, or for the administrator everyone's. Ordinary calls are here until they end."""
    exchange = exchange_of(request)
    jobs = exchange.service.jobs.listing(exchange.context.user)
    return Response(to_json({"jobs": jobs}), media_type=_JSON)


@router.get("/{id}", summary="Describe a job")
async def get_job(request: Request, id: str) -> Response:
    exchange = exchange_of(request)
    info = exchange.service.jobs.describe(exchange.context.user, id)
    return Response(to_json(info), media_type=_JSON)


@router.get("/{id}/result", summary="Fetch a job's result", openapi_extra=openapi.JOB_RESULT)
async def get_result(request: Request, id: str) -> Response:
    """The reply that `/v1/execute` would have given to the same request, or its error."""
    exchange = exchange_of(request)
    return reply_in(*exchange.service.jobs.result(exchange.context.user, id))


@router.delete("/{id}", summary="Cancel a job, or delete its result", status_code=204)
async def cancel_job(request: Request, id: str) -> None:
    exchange = exchange_of(request)
    exchange.service.jobs.cancel(exchange.context.user, id)


def _memo_bytes(exchange: Exchange) -> int:
    text = exchange.header(MEMO_HEADER.lower().encode()) or "0"
    if not re.fullmatch("[0-9]{1,9}", text) or int(text) > MAX_MEMO_BYTES:
        raise RequestError(f"{MEMO_HEADER} must be a size of at most {MAX_MEMO_BYTES} bytes")
    return int(text)
