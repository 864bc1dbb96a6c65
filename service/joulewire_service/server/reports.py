"""The report of a run, as the server writes it. The SDK's `Report` reads the same JSON."""

import time

from msgspec import UNSET, Raw, Struct, json

from joulewire_protocol.options import ExecutorName, Precision
from joulewire_protocol.reports import Checked
from joulewire_service.messages.results import RunResult, Work
from joulewire_service.messages.usage import Energy
from joulewire_service.server.context import RequestContext
from joulewire_service.server.queue_entries import Finished

_INEXACT_WORK = (
    "FLOPs and bytes count one trip of each while loop whose trips are not known beforehand, and "
    "the costlier branch of each conditional"
)
_encode = json.Encoder().encode


class Timing(Struct):
    queue_seconds: float
    compile_seconds: float
    run_seconds: float
    transfer_seconds: float
    total_seconds: float


class Report(Struct):
    id: str
    program: str
    executor: ExecutorName
    fallback: str | None
    device: str
    node: str
    attempts: int
    precision: Precision
    timing: Timing
    work: Work
    energy: Energy
    verification: Raw
    checked: Checked | None
    batch_size: int
    user: str
    notes: tuple[str, ...]


def write_report(
    context: RequestContext,
    program: str,
    precision: Precision,
    finished: Finished,
    note: str | None,
) -> bytes:
    result, _, usage, energy = finished.outcome
    assert isinstance(result, RunResult)
    assert usage is not None
    assert energy is not None
    energy.overhead = UNSET
    if not result.exact_work:
        energy.notes.append(_INEXACT_WORK)
    timing = Timing(
        finished.queue_seconds,
        compile_seconds=usage.compile.seconds if usage.compile else 0.0,
        run_seconds=max(usage.run.seconds - result.transfer_seconds, 0.0),
        transfer_seconds=result.transfer_seconds,
        total_seconds=time.monotonic() - context.started,
    )
    report = Report(
        context.id,
        program,
        result.executor,
        result.fallback,
        usage.device.name,
        finished.node,
        finished.attempts,
        precision,
        timing,
        result.work,
        energy,
        result.verification,
        result.checked,
        finished.batch_size,
        context.user.name,
        (*result.notes, note) if note else result.notes,
    )
    return _encode(report)
