"""Jobs: the submitted ones, which outlive their clients, and a view of all that are under way.

Inputs and results are in memory. The disk holds only who submitted what, so that after a restart
a job can say that it was lost.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from joulewire_protocol.codecs.message import over_limit
from joulewire_protocol.errors import (
    JobCancelledError,
    JobLostError,
    JobNotFoundError,
    JobPendingError,
    JoulewireError,
    RequestError,
    StorageError,
    from_code,
)
from joulewire_protocol.jobs import JobError, JobInfo
from joulewire_service.messages.tasks import InspectTask, ProfileTask
from joulewire_service.server.context import RequestContext
from joulewire_service.server.queue_entries import Entry
from joulewire_service.server.requests import ReplyForm, RunResponse
from joulewire_service.server.scheduler import Scheduler
from joulewire_service.server.stores.database import Database
from joulewire_service.server.stores.tensors import Holding, TensorStore
from joulewire_service.server.stores.users import User
from joulewire_service.settings import Settings

log = logging.getLogger(__name__)
SCHEMA = "CREATE TABLE IF NOT EXISTS jobs (id TEXT PRIMARY KEY, info TEXT) WITHOUT ROWID"
_KINDS = {ProfileTask: "profile", InspectTask: "upload"}
_LOST = JobLostError("the server was restarted, and lost this job or its result; submit it again")


@dataclass(eq=False)
class _Submitted:
    info: JobInfo  # "queued" until it ends, since the scheduler knows whether it runs
    memo: bytes = b""
    holding: Holding | None = None
    task: asyncio.Task[None] | None = None  # until it ends
    result: tuple[RunResponse, ReplyForm] | None = None


class JobStore:
    def __init__(
        self, settings: Settings, database: Database, scheduler: Scheduler, tensors: TensorStore
    ) -> None:
        self._settings, self._database = settings, database
        self._scheduler, self._tensors = scheduler, tensors
        self._jobs: dict[str, _Submitted] = {}
        self._ended: dict[str, datetime] = {}  # when each expires, soonest first
        with suppress(StorageError):  # the accounts, which share the file, report it
            rows = database.read_at_start("SELECT info FROM jobs")
            infos = [JobInfo.model_validate_json(document) for (document,) in rows]
            self._jobs = {info.id: _Submitted(info) for info in infos}
            ended = sorted((info.expires, info.id) for info in infos if info.expires)
            self._ended = {job_id: expires for expires, job_id in ended}
        for job in self._jobs.values():
            if not job.info.expires:
                self._end(job, _LOST)

    async def submit(
        self,
        context: RequestContext,
        run: Callable[[], Awaitable[RunResponse]],
        hold_inputs: Callable[[], Holding],
        form: ReplyForm,
        memo: bytes,
    ) -> JobInfo:
        self._make_room()
        info = _describe(context, "submitted")
        job = self._jobs[info.id] = _Submitted(info, memo, hold_inputs())

        async def finish() -> None:
            try:
                response = await run()
                self._drop(job)
                job.holding = self._tensors.hold(context.user, response.buffers, len(memo))
                job.result, job.memo = (response, form), memo
                self._end(job, None)
            except JoulewireError as error:
                if job.task:  # it has not been cancelled meanwhile
                    self._drop(job)
                    with suppress(JoulewireError):  # the error can do without its source lines
                        job.holding, job.memo = (
                            self._tensors.hold(context.user, (), len(memo)),
                            memo,
                        )
                    self._end(job, error)
            except Exception:
                log.exception("request %s failed", info.id)
                self._drop(job)
                self._end(job, JoulewireError(f"the job failed; the log has why, under {info.id}"))

        saved, job.task = self._save(info), asyncio.create_task(finish())
        await asyncio.sleep(0)
        if error := job.info.error:  # the scheduler refused it at once
            self._forget(job)
            raise from_code(error.code, error.detail)
        await asyncio.wait([saved])
        return info

    def listing(self, user: User) -> list[JobInfo]:
        self.expire()
        infos = {job_id: job.info for job_id, job in self._jobs.items()}
        infos |= {each.context.id: self._describe(each) for each in self._scheduler.entries()}
        visible = (info for info in infos.values() if user.may_use(info.user))
        return sorted(visible, key=lambda info: info.created)

    def describe(self, user: User, job_id: str) -> JobInfo:
        job, entry = self._find(user, job_id)
        info = self._describe(entry) if entry else self._jobs[job_id].info
        memo = job.memo.decode(errors="replace") if job and job.memo else None
        return info.model_copy(update={"memo": memo})

    def result(self, user: User, job_id: str) -> tuple[RunResponse, ReplyForm]:
        job, _ = self._find(user, job_id)
        if job is None:
            raise RequestError(
                f"job {job_id} is an ordinary call, whose result goes only to its caller; "
                "use client.submit or POST /v1/jobs for one to fetch later"
            )
        if error := job.info.error:
            raise from_code(error.code, error.detail)
        if job.result is None:
            raise JobPendingError(f"job {job_id} has not ended; ask again when its status is done")
        return job.result

    def cancel(self, user: User, job_id: str) -> None:
        """Whatever its status, the job holds nothing afterwards."""
        job, entry = self._find(user, job_id)
        error = JobCancelledError(f"job {job_id} was cancelled by {user.name}")
        if entry:
            self._scheduler.cancel(entry, error)
        if job:
            self._drop(job)
            if not job.info.error:
                self._end(job, error)

    def remove(self, user: User) -> None:
        for entry in self._scheduler.entries():
            if entry.user is user:
                self._scheduler.cancel(entry, user.removal())
        for job in [job for job in self._jobs.values() if job.info.user == user.name]:
            self._forget(job)

    def stop(self) -> None:
        """The next start finds the jobs that were under way lost."""
        for job in self._jobs.values():
            if job.task:
                job.task.cancel()

    def expire(self) -> None:
        now = datetime.now(UTC)
        while self._ended and self._ended[oldest := next(iter(self._ended))] <= now:
            self._forget(self._jobs[oldest])

    def _find(self, user: User, job_id: str) -> tuple[_Submitted | None, Entry | None]:
        self.expire()
        job = self._jobs.get(job_id)
        entry = next((e for e in self._scheduler.entries() if e.context.id == job_id), None)
        owner = job.info.user if job else entry.user.name if entry else None
        if owner is None or not user.may_use(owner):
            raise JobNotFoundError(
                f"{user.name} has no job {job_id!r:.80}: an ordinary call is forgotten when it "
                "ends, and a submitted job tensor_idle_seconds="
                f"{self._settings.tensor_idle_seconds:g} later; `joulewire jobs` lists the others"
            )
        return job, entry

    def _describe(self, entry: Entry) -> JobInfo:
        job = self._jobs.get(entry.context.id)
        kind = _KINDS.get(type(entry.job.task), "run")
        info = job.info if job else _describe(entry.context, kind)
        running = {"status": "running", "started": _date_of(entry.since)}
        return info.model_copy(update=running) if entry.worker else info

    def _make_room(self) -> None:
        self.expire()
        if len(self._jobs) >= (most := self._settings.max_resident_tensors):
            spare = next((each for each in self._ended if self._jobs[each].info.error), None)
            if spare is None:
                subject = "unless some are cancelled, the number of submitted jobs and results"
                raise over_limit(subject, len(self._jobs) + 1, "max_resident_tensors", most)
            self._forget(self._jobs[spare])

    def _end(self, job: _Submitted, error: JoulewireError | None) -> None:
        if job.task and job.task is not asyncio.current_task():
            job.task.cancel()
        cancelled = isinstance(error, JobCancelledError)
        expires = datetime.now(UTC) + timedelta(seconds=self._settings.tensor_idle_seconds)
        ending = {
            "status": "cancelled" if cancelled else "failed" if error else "done",
            "error": error and JobError(code=error.code, detail=str(error)),
            "expires": expires,
        }
        job.info, job.task = job.info.model_copy(update=ending), None
        self._ended.pop(job.info.id, None)
        self._ended[job.info.id] = expires
        if error:  # a result does not outlive the server, so on the disk its job stays unfinished
            self._save(job.info)

    def _drop(self, job: _Submitted) -> None:
        if job.holding:
            self._tensors.let_go(job.holding)
        job.holding, job.result, job.memo = None, None, b""

    def _forget(self, job: _Submitted) -> None:
        if job.task:
            job.task.cancel()
        job.task = None
        self._drop(job)
        self._jobs.pop(job.info.id, None)
        self._ended.pop(job.info.id, None)
        self._write("DELETE FROM jobs WHERE id = ?", job.info.id)

    def _save(self, info: JobInfo) -> asyncio.Future[int]:
        return self._write(
            "INSERT OR REPLACE INTO jobs VALUES (?, ?)", info.id, info.model_dump_json()
        )

    def _write(self, statement: str, *parameters: str) -> asyncio.Future[int]:
        """A failure is ignored, so that a full disk fails no job."""
        written = self._database.execute(statement, *parameters)
        written.add_done_callback(asyncio.Future.exception)
        return written


def _describe(context: RequestContext, kind: str) -> JobInfo:
    return JobInfo(
        id=context.id,
        user=context.user.name,
        program=context.program,
        kind=kind,
        status="queued",
        created=_date_of(context.started),
    )


def _date_of(monotonic: float) -> datetime:
    return datetime.now(UTC) - timedelta(seconds=time.monotonic() - monotonic)
