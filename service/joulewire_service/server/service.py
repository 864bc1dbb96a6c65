"""What the server does for a request, apart from HTTP: runs, uploads and profiles."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from msgspec import structs

from joulewire_protocol.accounts import ADMIN
from joulewire_protocol.errors import (
    JoulewireError,
    LimitError,
    PayloadError,
    RequestError,
    TensorNotFoundError,
)
from joulewire_protocol.jobs import JobInfo
from joulewire_protocol.options import ProfileOptions, RunOptions
from joulewire_service.messages import tasks
from joulewire_service.messages.config import BUILT_INS
from joulewire_service.messages.results import (
    NULL,
    DecodedOip,
    Description,
    Inspection,
    ProfileResult,
    RunResult,
)
from joulewire_service.messages.usage import CPU
from joulewire_service.pool.factory import open_pool
from joulewire_service.pool.interface import Job, Outcome, StoredObject, Worker
from joulewire_service.pool.shared_memory import Buffer, SharedMemory
from joulewire_service.server import metrics, telemetry
from joulewire_service.server.accounts import usage_table
from joulewire_service.server.accounts.accounts import Accounts
from joulewire_service.server.batching import BatchPolicy, Rows, why_unbatchable
from joulewire_service.server.byte_budget import ByteBudget
from joulewire_service.server.context import RequestContext
from joulewire_service.server.idempotency import IdempotencyCache
from joulewire_service.server.queue_entries import Entry, Finished
from joulewire_service.server.reports import write_report
from joulewire_service.server.requests import (
    Body,
    ObjectResolver,
    ReplyForm,
    ResolvedProgram,
    RunRequest,
    RunResponse,
)
from joulewire_service.server.run_time_estimates import Workload
from joulewire_service.server.scheduler import Scheduler
from joulewire_service.server.statistics import Statistics
from joulewire_service.server.stores import jobs
from joulewire_service.server.stores.database import Database
from joulewire_service.server.stores.programs import ProgramStore, StoredProgram, check_etag
from joulewire_service.server.stores.tensors import TensorStore
from joulewire_service.server.stores.users import User, UserStore
from joulewire_service.server.tensor_uploads import TensorCopier
from joulewire_service.settings import Settings

if TYPE_CHECKING:
    from joulewire_service.server.model_loading import ModelLoader

IDENTITY = ResolvedProgram("identity", None)
_NO_BODY = Buffer.of(b"")
_PUT = RunOptions(executor="reference", keep=True)


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.codec_limits = settings, settings.codec_limits
        self.budget = ByteBudget(settings.max_inflight_bytes)
        self.memory = SharedMemory(settings.max_inflight_bytes // 2)
        self.programs = ProgramStore(settings, self.memory)  # which makes the data directory
        self.users = UserStore(settings)
        schema = f"{usage_table.SCHEMA}; {jobs.SCHEMA}"
        self._database = Database(settings.data_dir / "accounts.sqlite3", schema, "wal")
        self.accounts = Accounts(settings, self._database)
        self.scheduler = Scheduler(settings, self.memory.allocate, self.accounts)
        self.tensors = TensorStore(settings, self.memory)
        self.jobs = jobs.JobStore(settings, self._database, self.scheduler, self.tensors)
        self.idempotency = IdempotencyCache(self.tensors)
        self._copier = TensorCopier(settings, self.memory, self.tensors)
        self.models: ModelLoader | None = None  # if there are --models
        self._built_in_statistics = {name: Statistics() for name in BUILT_INS}
        metrics.QUEUE_LENGTH.set_function(lambda: self.scheduler.queue_length)
        metrics.WORKERS.set_function(lambda: len(self.scheduler.workers))
        metrics.RESIDENT_BYTES.set_function(lambda: self.tensors.total_bytes)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The accounts close after the workers, so that the attempts cut short are in them."""
        async with AsyncExitStack() as stack:
            for close in (self._database.close, self.users.database.close, telemetry.flush):
                stack.callback(close)
            await stack.enter_async_context(self.accounts.recording())
            pool = open_pool(self.settings, self.memory, self.scheduler, self.accounts.count_meters)
            if ledger := await stack.enter_async_context(pool):
                self._copier.ledger = ledger
                self.accounts.read_meters_of(ledger)
            stack.callback(asyncio.create_task(self._sweep()).cancel)
            stack.callback(self.jobs.stop)
            yield

    async def _sweep(self) -> None:
        """Frees what has expired even if no request comes."""
        while True:
            await asyncio.sleep(min(self.settings.tensor_idle_seconds, 60))
            self.jobs.expire()
            self.tensors.expire()

    def new_context(self, user: User) -> RequestContext:
        return RequestContext(self.settings, self.budget, user)

    async def remove_user(self, name: str) -> None:
        user = await self.users.remove(name)
        self.jobs.remove(user)
        self.tensors.release(user, [each.id for each in self.tensors.listing(user)])
        self.programs.evict_all_of(user)

    def resolve(self, user: User, name: str | None, if_match: str | None) -> ResolvedProgram:
        stored = None if name is None else self.programs.get(user, name)
        if name and stored:
            check_etag(name, stored, if_match)
        return ResolvedProgram(name, stored)

    def statistics(self, program: ResolvedProgram) -> Statistics:
        if program.stored:
            return program.stored.statistics
        return self._built_in_statistics.get(program.name or "") or Statistics()

    async def run(self, context: RequestContext, request: RunRequest) -> RunResponse:
        return await self._finish(context, request, self._enqueue(context, request))

    async def run_each(
        self, context: RequestContext, requests: Sequence[RunRequest]
    ) -> list[RunResponse | JoulewireError]:
        """The calls of one request, each with its own ending."""
        self.scheduler.admit(context.user)
        context.program = requests[0].program.name
        entries: list[Entry | JoulewireError] = []
        endings: list[RunResponse | JoulewireError] = []
        try:
            for number, request in enumerate(requests):
                try:
                    entries.append(self._enqueue(context.part(number), request))
                except JoulewireError as error:
                    entries.append(error)
            for request, entry in zip(requests, entries, strict=True):
                try:
                    if isinstance(entry, JoulewireError):
                        raise entry
                    endings.append(await self._finish(entry.context, request, entry))
                except JoulewireError as error:
                    endings.append(error)
        finally:
            for entry in reversed(entries[len(endings) :]):
                if isinstance(entry, Entry):
                    self.scheduler.abandon(entry)
        return endings

    def most_calls(self, user: User, request: RunRequest) -> int:
        """How many like it are worth sending in one request."""
        with suppress(TensorNotFoundError):
            if _may_group(request):
                most = self.scheduler.most_calls(self._workload(user, request))
                return max(
                    min(most, self.settings.max_body_bytes // len(request.body.buffer.data)), 1
                )
        return 1

    def _enqueue(self, context: RequestContext, request: RunRequest) -> Entry:
        context.program = request.program.name
        job, rows = self._job(context, request), self._rows(context.user, request)
        try:
            workload, may_group = self._workload(context.user, request), _may_group(request)
            return self.scheduler.enqueue(job, context, workload, rows=rows, may_group=may_group)
        except JoulewireError:
            self.statistics(request.program).count_failure(time.monotonic() - context.body_read)
            raise

    async def _finish(
        self, context: RequestContext, request: RunRequest, entry: Entry
    ) -> RunResponse:
        statistics, rows = self.statistics(request.program), entry.rows
        try:
            finished = await self.scheduler.wait(entry)
        except BaseException:
            statistics.count_failure(time.monotonic() - context.body_read)
            raise
        seconds = time.monotonic() - context.body_read
        statistics.count_success(finished, rows.size if rows else 1, seconds)
        return self._respond(context, request, finished)

    async def submit(
        self, context: RequestContext, request: RunRequest, form: ReplyForm, memo: bytes
    ) -> JobInfo:
        """Run it with nobody waiting. Its bytes count as resident, and no longer as in flight."""
        context.program, body = request.program.name, request.body
        if request.options.timeout is None:
            context.wait_patiently()
        context.reservation.release()
        held = [self.tensors.get(context.user, each) for each in body.residents]
        run = partial(self.run, context, request._replace(held=held))
        hold = partial(self.tensors.hold, context.user, [body.buffer], len(memo), body.residents)
        return await self.jobs.submit(context, run, hold, form, memo)

    async def warm(
        self, context: RequestContext, program: StoredProgram, body: Buffer, worker: Worker
    ) -> None:
        """Run a bundle of inputs on one worker, as `/v2` would, and drop the outputs."""
        resolved, reply = ResolvedProgram(None, program), tasks.CodecReply("bundle")
        request = RunRequest(
            resolved, Body("bundle", body), RunOptions(), reply, offers_onnxruntime=True
        )
        job = self._job(context, request)
        assert isinstance(job.task, tasks.RunTask)
        job = job._replace(task=structs.replace(job.task, compiles_at_once=True))
        await self.scheduler.wait(self.scheduler.enqueue(job, context, only_on=worker))

    def _job(self, context: RequestContext, request: RunRequest) -> Job:
        program, body, options, reply, numbered_sources, _, offers_onnxruntime, held = request
        verify = None
        if options.verify:
            verify = tasks.Tolerances(options.rtol, options.atol, options.max_mismatches)
        task = tasks.RunTask(
            context.id,
            program.key,
            body.codec,
            reply,
            options.executor,
            options.precision,
            verify,
            body.json_bytes,
            numbered_sources,
            offers_onnxruntime,
        )
        uses = (program.key, *body.residents) if program.key else body.residents
        fetch = ObjectResolver(self.tensors, context.user, program.stored, held).fetch
        return Job(task, body.buffer, fetch, context.reservation.grow_reply, uses)

    def _rows(self, user: User, request: RunRequest) -> Rows | None:
        """What the call could bring to a batch. Other precisions round too much to be compared."""
        stored, options = request.program.stored, request.options
        if not (stored and stored.batching) or options.verify or options.precision != "native":
            return None
        if (found := request.body.rows(self.codec_limits)) is None:
            return None
        size, types = found
        # Different users' rows meet only on the administrator's word that they are independent.
        sharers = None if stored.owner == ADMIN else user
        form = stored.key, types, options.executor, request.offers_onnxruntime, sharers
        return Rows(stored.batching, form, size)

    async def put(self, context: RequestContext, body: Body) -> RunResponse:
        request = RunRequest(IDENTITY, body, _PUT, tasks.KeepReply())
        if finished := await self._copier.copy(context.user, body):
            context.program, energy = usage_table.TENSORS, finished.outcome.energy
            assert energy is not None
            self.accounts.charge(
                context, finished.node, CPU, energy, jobs=0, start=context.body_read
            )
            return self._respond(context, request, finished)
        return await self.run(context, request)

    async def profile(
        self,
        context: RequestContext,
        program: ResolvedProgram,
        body: Body,
        options: ProfileOptions,
        *,
        numbered_sources: bool,
        offers_onnxruntime: bool,
    ) -> bytes:
        """Gives a `Profile` as JSON."""
        context.program = program.name
        seconds = min(self.settings.profile_seconds, context.timeout_seconds / 2)
        flags = numbered_sources, offers_onnxruntime
        task = tasks.ProfileTask(
            context.id, program.key, body.codec, options.tolerance, seconds, *flags
        )
        result = (await self._submit_internal(context, task, body.buffer, program.stored)).result
        assert isinstance(result, ProfileResult)
        return bytes(result.profile)

    async def decode_oip_body(
        self, context: RequestContext, body: Buffer, encoding: str | None, json_bytes: int | None
    ) -> tuple[Buffer, int]:
        """Have a worker make an OIP request cheap to parse. Gives it, and the size of its JSON."""
        task = tasks.DecodeOipTask(context.id, encoding, json_bytes)
        result, (decoded,), _, _ = await self._submit_internal(context, task, body)
        assert isinstance(result, DecodedOip)
        return decoded, result.json_bytes

    async def inspect(
        self,
        context: RequestContext,
        codec: str,
        body: Buffer,
        on_late: Callable[[StoredProgram], None] | None = None,
        *,
        trusted: bool = False,
    ) -> StoredProgram:
        """Have a worker check an upload. Gives it as a program that is not yet stored."""
        upload = self.programs.new_upload(codec, body, trusted=trusted)

        def salvage(outcome: Outcome) -> None:
            if on_late and isinstance(outcome.result, Inspection):
                with suppress(JoulewireError):
                    on_late(StoredProgram.of(upload, outcome.result))

        task = tasks.InspectTask(context.id, upload.key)
        result = (await self._submit_internal(context, task, _NO_BODY, upload, salvage)).result
        assert isinstance(result, Inspection)
        return StoredProgram.of(upload, result)

    async def upload(
        self,
        context: RequestContext,
        name: str,
        codec: str,
        body: Buffer,
        if_match: str | None,
        max_batch_size: int | None,
    ) -> Description:
        """Store a program under a name or its digest."""
        user, context.program = context.user, name
        if not name.startswith("sha256:"):
            program = await self.inspect(context, codec, body)
            if missing := program.missing_constants:
                raise PayloadError(f"the graph needs a constant: add a tensor named {missing[0]}")
            if max_batch_size:
                if reason := why_unbatchable(program.description):
                    raise RequestError(
                        f"this program cannot be batched, since {reason}: leave max_batch_size "
                        "out, or export a model whose inputs and outputs all have rows on axis 0"
                    )
                program.batch(BatchPolicy(name, max_batch_size))
            # Shielded: a disconnect must not leave the disk and the registry out of sync.
            await asyncio.shield(self.programs.register(user, name, program, if_match))
            return program.description

        if max_batch_size:
            raise RequestError("max_batch_size is for a named program; give this one a name")

        def cache(program: StoredProgram) -> None:
            if name != (digest := program.description.digest):
                raise PayloadError(f"this program's digest is {digest}; PUT it under that")
            self.programs.cache(user, program)

        if (same := self.programs.cached_copy(user, name, codec, body)) is not None:
            return same.description
        # One that is checked only after its deadline is kept too, so that a retry finds it.
        cache(program := await self.inspect(context, codec, body, on_late=cache))
        return program.description

    async def _submit_internal(
        self,
        context: RequestContext,
        task: tasks.Task,
        body: Buffer,
        program: StoredObject | None = None,
        on_late: Callable[[Outcome], None] | None = None,
    ) -> Outcome:
        fetch = ObjectResolver(self.tensors, context.user, program).fetch
        uses = (program.key,) if program else ()
        job = Job(task, body, fetch, context.reservation.grow_reply, uses)
        return (
            await self.scheduler.wait(self.scheduler.enqueue(job, context, on_late=on_late))
        ).outcome

    def _workload(self, user: User, request: RunRequest) -> Workload:
        program, body, options = request[:3]
        resident_types = tuple(self.tensors.get(user, each).info.type for each in body.residents)
        inputs = len(body.buffer.data) if body.types is None else (body.types, resident_types)
        kind = program.digest, inputs, options.executor, options.precision, options.verify
        return Workload(kind, body.types is not None, body.buffer.data)

    def _respond(
        self, context: RequestContext, request: RunRequest, finished: Finished
    ) -> RunResponse:
        result, buffers, _, _ = finished.outcome
        assert isinstance(result, RunResult)
        name = request.program.name or ""
        if result.inspection:  # of the graph that the body carried
            upload = self.programs.new_upload("bundle", buffers.pop())
            name = result.inspection.description.digest
            with suppress(LimitError):  # the run itself is done, and need not fail for that
                self.programs.cache(context.user, StoredProgram.of(upload, result.inspection))
        note = request.program.stored.batching_note if request.program.stored else None
        report = write_report(context, name, request.options.precision, finished, note)
        if isinstance(request.reply, tasks.KeepReply):
            mask = request.returned_mask
            returned = {i: buffer.data for i, buffer in enumerate(buffers) if mask >> i & 1}
            self.tensors.add(context.user, result.kept, buffers, but=returned)
            sent = [buffers[index] for index in returned]
            return RunResponse(report, kept=result.kept, returned=returned, buffers=sent)
        slots = None if result.slots == NULL else bytes(result.slots)
        return RunResponse(report, [buffer.data for buffer in buffers], slots, buffers=buffers)


def _may_group(request: RunRequest) -> bool:
    stored = request.program.stored
    return not (request.options.verify or request.held or (stored and stored.batching))
