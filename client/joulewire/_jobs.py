"""Jobs that outlive their client: submitting, finding, cancelling and waiting for them."""

import math
import os
import threading
import time
from functools import partial
from numbers import Real
from typing import Any, NoReturn
from urllib.parse import quote

from pydantic import ValidationError

from joulewire import _notes, _source_lines
from joulewire._calls import Calls, check_options, restate
from joulewire._http.errors import error_of_reply, foreign_reply
from joulewire._http.exchange import Deadline, exchange, exchange_json
from joulewire._http.messages import Reply, Request, Steps
from joulewire._memo import Memo
from joulewire._program_cache import Runnable
from joulewire._resident import Drive
from joulewire._results import Result
from joulewire._submitting import submittable, with_memo
from joulewire_protocol.errors import (
    BusyError,
    ConnectError,
    DeadlineError,
    RequestError,
    VerificationError,
)
from joulewire_protocol.jobs import JobInfo, JobStatus
from joulewire_protocol.options import RunOptions
from joulewire_protocol.tensors import DTYPES
from joulewire_tracer import Program

_SHORTEST_PAUSE_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 2.0
_RESTART_SECONDS = 300.0  # how long a wait goes on while the server does not answer


class Job:
    """A run on the server, with an `.id`. If an `AsyncClient` gave it, await its methods."""

    def __init__(self, info: JobInfo, calls: Calls, drive: Drive) -> None:
        self.id = info.id
        self._info, self._calls, self._drive = info, calls, drive

    def status(self) -> Any:
        """Ask the server: `queued`, `running`, `done`, `failed` or `cancelled`."""
        return self._drive(self._status())

    def cancel(self) -> Any:
        """Stop it, or if it is done, delete its result."""
        return self._drive(self._cancel())

    def result(self, timeout: float | None = None) -> Any:
        """Wait for its `Result`, or raise its error. The job goes on if the wait ends early."""
        return self._drive(self._result(timeout))

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Job cannot be pickled or copied; pass on its .id, and find it again with "
            "client.job(id)"
        )

    def __repr__(self) -> str:
        info = self._info
        program = short_name(info.program)
        return f"<Job {self.id}: {program} for {info.user}, {info.status} when last seen>"

    def _status(self) -> Steps[JobStatus]:
        self._info = _info_in((yield from exchange(Request("GET", _route_of(self.id)))))
        return self._info.status

    def _cancel(self) -> Steps[None]:
        yield from exchange(Request("DELETE", _route_of(self.id)))
        if self._info.status != "failed":
            self._info = self._info.model_copy(update={"status": "cancelled"})

    def _result(self, timeout: float | None) -> Steps[Result]:
        reply = yield from self._wait(timeout)
        memo = Memo.decode(self._info.memo)
        if reply.status >= 300:
            restate(error := error_of_reply(reply), Deadline(memo.timeout), memo.sources())
            raise error
        outputs, report = self._calls.decode(reply, [DTYPES[name] for name in memo.dtypes])
        result = Result(
            memo.value(outputs), _source_lines.restore_in_report(report, memo.sources())
        )
        verification = result.report.verification
        if (memo.verify or verification) and not (verification and verification.passed):
            raise VerificationError(str(verification), result)
        if _notes.needs_notes(result.report, memo):
            noted = yield from _notes.noted(result.report, memo, self._calls.accelerator_of)
            return Result(result.value, noted)
        return result

    def _wait(self, timeout: float | None) -> Steps[Reply]:
        """The reply that holds the job's result or its error."""
        if not (timeout is None or (isinstance(timeout, Real) and timeout >= 0)):
            raise RequestError(f"timeout={timeout!r:.100}: give seconds, 0 or more, or None")
        end = time.monotonic() + (math.inf if timeout is None else timeout)
        pause_seconds, silent_seconds = _SHORTEST_PAUSE_SECONDS, 0.0
        while True:
            try:
                if reply := (yield from self._poll(max(end - time.monotonic(), 1.0))):
                    return reply
                state, silent_seconds = f"is still {self._info.status}, and goes on", 0.0
            except (ConnectError, BusyError) as error:
                state = f"may go on, but the server cannot be asked ({error})"
                # Pauses are counted, not clock time, so a laptop's sleep costs no patience.
                silent_seconds += pause_seconds
                if silent_seconds > _RESTART_SECONDS:
                    raise ConnectError(f"the job {self.id} {state}") from None
            if (remaining_seconds := end - time.monotonic()) <= 0:
                raise DeadlineError(
                    f"after a wait of {timeout:g} s, the job {self.id} {state}; call .result() "
                    "again, or .cancel() it"
                )
            yield min(pause_seconds, remaining_seconds)
            pause_seconds = min(1.3 * pause_seconds, _LONGEST_PAUSE_SECONDS)

    def _poll(self, timeout_seconds: float) -> Steps[Reply | None]:
        route = _route_of(self.id)
        reply = yield from _get_once(route, timeout_seconds)
        self._info = info = _info_in(reply)
        if info.kind == "submitted" and info.status in ("queued", "running"):
            return None
        return (yield from _get_once(f"{route}/result", timeout_seconds))


class Jobs:
    def __init__(self, calls: Calls, drive: Drive) -> None:
        self._calls, self._drive = calls, drive
        self._uploading: dict[int, threading.Lock] = {}  # by process: a fork may copy a held one

    def submit(
        self, program: Runnable, arguments: tuple[Any, ...], options: RunOptions
    ) -> Steps[Job]:
        check_options(options, None)
        invocation = submittable(program, arguments, options)
        self._calls.generalise(invocation)
        yield from self._upload_once(invocation.program, options.timeout)
        amend = partial(with_memo, invocation, options, os.urandom(16).hex())
        _, reply = yield from self._calls.send("jobs", invocation, options, amend=amend)
        return self._job(_info_in(reply))

    def find(self, job_id: str) -> Steps[Job]:
        return self._job(_info_in((yield from exchange(Request("GET", _route_of(job_id))))))

    def find_all(self) -> Steps[list[Job]]:
        return list(map(self._job, (yield from listing())))

    def _job(self, info: JobInfo) -> Job:
        return Job(info, self._calls, self._drive)

    def _upload_once(self, program: Program | str, timeout_seconds: float | None) -> Steps[None]:
        """Calls that are submitted at the same time take turns, so only one sends the weights."""
        lock = self._uploading.setdefault(os.getpid(), threading.Lock())
        while isinstance(program, Program) and not self._calls.cache.knows(program):
            if lock.acquire(blocking=False):
                try:
                    yield from self._calls.describe(program, timeout_seconds)
                    return
                finally:
                    lock.release()
            yield 5 * _SHORTEST_PAUSE_SECONDS


def listing() -> Steps[list[JobInfo]]:
    answer = yield from exchange_json(Request("GET", "/v1/jobs"))
    return list(map(JobInfo.model_validate, answer["jobs"]))


def short_name(program: str | None) -> str:
    """A digest is cut as in a `Program`'s repr."""
    return program[:19] if program and program.startswith("sha256:") else program or "(unnamed)"


def _route_of(job_id: str) -> str:
    if not (isinstance(job_id, str) and job_id.strip("./")):
        raise RequestError(f"{job_id!r:.100} is not a job's id; give the text of a Job's .id")
    return f"/v1/jobs/{quote(job_id, safe='', errors='replace')}"


def _get_once(route: str, timeout_seconds: float) -> Steps[Reply]:
    """Raises a `ConnectError` within the steps, if the server itself did not answer."""
    reply: Reply | ConnectError = yield Request(
        "GET", route, timeout_seconds=timeout_seconds, returns_failure=True
    )
    if isinstance(reply, ConnectError):
        raise reply
    if reply.status >= 300 and isinstance(error := error_of_reply(reply), ConnectError):
        raise error
    return reply


def _info_in(reply: Reply) -> JobInfo:
    if reply.status >= 300:
        raise error_of_reply(reply)
    try:
        return JobInfo.model_validate_json(reply.body.tobytes())
    except ValidationError:
        raise foreign_reply(reply) from None
