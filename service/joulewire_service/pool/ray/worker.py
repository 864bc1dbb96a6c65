"""The server's end of one worker on a cluster, and of the connection that all of them share."""

import asyncio
import itertools
from collections.abc import Mapping
from contextlib import suppress

from joulewire_protocol.errors import BusyError, DeviceLostError, JoulewireError, WorkerLostError
from joulewire_service.messages.channel import Fetch
from joulewire_service.messages.results import Failure
from joulewire_service.messages.usage import MeterStatus
from joulewire_service.pool.interface import Allowance, Job, OnDone, Outcome, StoredObject
from joulewire_service.pool.ray import messages
from joulewire_service.pool.ray.driver_socket import Link
from joulewire_service.pool.shared_memory import BLOCK_PREFIX, Buffer

_Reply = tuple[Fetch | messages.Finished, list[Buffer]]


class Connection:
    """The jobs in progress through one driver, and what that has put in Ray's object store."""

    def __init__(self, link: Link[messages.FromDriver]) -> None:
        self.link = link
        self.job_numbers = itertools.count()
        self.uploaded: set[str] = set()
        self._pending: dict[int, tuple[str, asyncio.Future[_Reply]]] = {}  # each with its node
        self._lost: str | None = None

    async def exchange(self, request: messages.Request, buffers: list[memoryview]) -> _Reply:
        if self._lost:
            raise WorkerLostError(self._lost)
        self.link.send(request, buffers)
        reply: asyncio.Future[_Reply] = asyncio.get_running_loop().create_future()
        self._pending[request.job] = request.node, reply
        try:
            return await reply
        finally:
            del self._pending[request.job]

    def on_response(self, response: messages.Response, buffers: list[Buffer]) -> None:
        if (pending := self._pending.get(response.job)) and not pending[1].done():
            pending[1].set_result((response.reply, buffers))

    def lose(self, cause: str, node: str | None = None) -> None:
        """Fail the jobs on one node, or on all."""
        if node is None:
            self._lost = cause
        for place, reply in self._pending.values():
            if node in (None, place) and not reply.done():
                reply.set_exception(WorkerLostError(cause))

    def release(self, key: str) -> None:
        if not key.startswith(BLOCK_PREFIX):
            self.uploaded.discard(key)
            self.link.send(messages.Release(key))


class RayWorker:
    def __init__(
        self, connection: Connection, node: str, worker_id: str, state: messages.WorkerState
    ) -> None:
        self.node, self.pid, self.ready, self.alive = node, state.pid, state.ready, True
        self.progress = state.progress
        self.node_meters: list[MeterStatus] = []
        self._connection, self._id = connection, worker_id
        self._job_number = 0
        self._allowance: Allowance | None = None
        self._sent = False

    def start(self, job: Job, seconds_left: float, crowded: bool, on_done: OnDone) -> None:
        self._job_number = next(self._connection.job_numbers)
        self._allowance, self._sent = None, False
        start = messages.Start(job.task, seconds_left, crowded)
        self._running = asyncio.create_task(self._run(job, start, on_done))

    def abandon(self, allowance: Allowance) -> None:
        self._allowance = allowance
        if self._sent:
            abandon = messages.Abandon(allowance)
            self._connection.link.send(
                messages.Request(self.node, self._id, self._job_number, abandon)
            )

    def import_seconds(self, since: float) -> float:
        return 0.0

    def meters(self) -> list[MeterStatus]:
        return self.node_meters

    async def _run(self, job: Job, start: messages.Start, on_done: OnDone) -> None:
        try:
            outcome = await self._converse(job, start)
        except WorkerLostError as error:
            outcome = Outcome.unmetered(error)
        result, self.progress = outcome.result, None
        if isinstance(result, Failure) and result.code in _FATAL_CODES:
            self.alive = False
        on_done(outcome)

    async def _converse(self, job: Job, start: messages.Start) -> Outcome:
        objects: dict[str, StoredObject] = {}
        for key in job.uses:
            with suppress(JoulewireError):  # the worker will ask, if it needs this one
                (objects[key],) = await job.fetch([key])
        sent = set(objects.values())
        self._sent = True
        if self._allowance:  # the driver must hear of the job first
            asyncio.get_running_loop().call_soon(self.abandon, self._allowance)
        reply, buffers = await self._exchange(start, objects, [job.body.data])
        while isinstance(reply, Fetch):
            try:
                objects = dict(zip(reply.keys, await job.fetch(reply.keys), strict=True))
            except JoulewireError as refusal:
                reply, buffers = await self._exchange(Failure.of(refusal), {}, [])
            else:
                sent.update(objects.values())
                reply, buffers = await self._exchange(messages.Provide(), objects, [])
        result = reply.result
        if isinstance(result, Failure) and result.code == BusyError.code:
            self._connection.uploaded -= {each.key for each in sent}  # the store may have been full
        try:
            job.reserve(sum(len(buffer.data) for buffer in buffers))
        except BusyError as refusal:
            result, buffers = Failure.of(refusal), []
        return Outcome(result, buffers, reply.usage, reply.energy)

    async def _exchange(
        self,
        action: messages.Start | messages.Provide | Failure,
        objects: Mapping[str, StoredObject],
        buffers: list[memoryview],
    ) -> _Reply:
        shared, uploaded = [], self._connection.uploaded
        for asked_as, each in objects.items():
            shared.append(messages.SharedObject(asked_as, each.info, each.key not in uploaded))
            if shared[-1].upload:
                uploaded.add(each.key)
                buffers.append(each.buffer.data)
        request = messages.Request(self.node, self._id, self._job_number, action, tuple(shared))
        return await self._connection.exchange(request, buffers)


_FATAL_CODES = WorkerLostError.code, DeviceLostError.code
