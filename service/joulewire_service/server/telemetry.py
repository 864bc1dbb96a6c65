"""Log lines and metrics, written in batches: that costs a request a fraction of writing its own."""

import asyncio
import time
from typing import NamedTuple

from joulewire_service import logs
from joulewire_service.messages.results import Failure, Result, RunResult
from joulewire_service.messages.tasks import DecodeOipTask, InspectTask, ProfileTask, RunTask, Task
from joulewire_service.messages.usage import Energy, Usage
from joulewire_service.server import metrics
from joulewire_service.server.context import RequestContext

CLIENT_LEFT = 499  # only ever logged, as nginx does
_DELAY_SECONDS = 0.05
_METHODS = {"GET", "POST", "PUT", "DELETE"}
_TASK_NAMES = {
    RunTask: "run",
    InspectTask: "inspect",
    DecodeOipTask: "decode",
    ProfileTask: "profile",
}


class RequestRecord(NamedTuple):
    id: str
    method: str
    path: str
    route: str | None  # None for an attempt that ended after its request
    status: int
    code: str  # of its error, or "-"
    seconds: float
    user: str
    program: str
    joules: float


class UsageRecord(NamedTuple):
    """One attempt at one task, however it ended."""

    task: Task
    result: Result
    usage: Usage | None
    energy: Energy
    queue_seconds: float
    abandoned: bool  # nobody was waiting for it any more


_pending: list[tuple[float, RequestRecord | UsageRecord]] = []


def record(entry: RequestRecord | UsageRecord) -> None:
    if not _pending:
        asyncio.get_running_loop().call_later(_DELAY_SECONDS, flush)
    _pending.append((time.time(), entry))


def record_request(
    context: RequestContext,
    method: str,
    path: str,
    route: str | None,
    status: int,
    code: str,
    seconds: float,
) -> None:
    """Each joule that a request's attempts were charged is in one line of the log."""
    charge = context.user.name, context.program or "-", context.joules
    context.joules, context.logged = 0.0, True
    record(RequestRecord(context.id, method, path, route, status, code, seconds, *charge))


def record_late_attempt(
    context: RequestContext, result: Result, seconds: float, *, abandoned: bool
) -> None:
    status, code = CLIENT_LEFT if abandoned else 200, "-"
    if isinstance(result, Failure) and not abandoned:
        status, code = result.error().status, result.code
    record_request(context, "JOB", f"/v1/jobs/{context.id}", None, status, code, seconds)


def flush() -> None:
    entries = _pending.copy()
    _pending.clear()
    for now, entry in entries:
        if isinstance(entry, RequestRecord):
            _write_request(now, entry)
        else:
            _count_attempt(entry)


def _write_request(now: float, request: RequestRecord) -> None:
    request_id, method, path, route, status, code, seconds, user, program, joules = request
    if route:
        known = method if method in _METHODS else "other"
        metrics.child(metrics.REQUESTS, route, known, status).inc()
        metrics.child(metrics.LATENCY, route).observe(seconds)
    shown = "/v1/tensors/{id}" if path.startswith("/v1/tensors/") else path[:300]  # it is a secret
    logs.log_request(
        now,
        id=request_id,
        method=method,
        path=shown,
        status=status,
        code=code,
        seconds=seconds,
        user=user,
        program=program,
        joules=joules,
    )


def _count_attempt(attempt: UsageRecord) -> None:
    task, result, usage, energy, queue_seconds, abandoned = attempt
    ending = "abandoned" if abandoned else "failed" if isinstance(result, Failure) else "answered"
    name = _TASK_NAMES[type(task)]
    metrics.child(metrics.ATTEMPTS, name, ending).inc()
    if energy.joules is not None:
        joules = energy.joules + energy.compile_joules + energy.verify_joules
        metrics.child(metrics.ATTEMPT_JOULES, name, ending, energy.method).inc(joules)
    if usage and isinstance(result, RunResult):
        for verdict in result.check_results:
            metrics.child(metrics.CHECKS, verdict).inc()
        metrics.QUEUE_SECONDS.observe(queue_seconds)
        metrics.child(metrics.COMPILE_CACHE, "miss" if usage.compile else "hit").inc()
