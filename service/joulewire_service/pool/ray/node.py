"""The Ray actor that looks after one node. It keeps local workers, as a server on its own does."""

import asyncio
import contextlib
import os
import secrets
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version

from msgspec import json

from joulewire_protocol.errors import JoulewireError, UnsupportedError, WorkerLostError
from joulewire_service import logs, settings, system
from joulewire_service.messages.channel import Fetch, ObjectInfo
from joulewire_service.messages.config import Config
from joulewire_service.messages.results import Failure
from joulewire_service.messages.tasks import ProfileTask
from joulewire_service.pool.interface import Allowance, Job, Outcome, StoredObject
from joulewire_service.pool.local import LocalWorker
from joulewire_service.pool.ray import messages
from joulewire_service.pool.ray.payloads import Payload, pack, unpack
from joulewire_service.pool.shared_memory import SharedMemory
from joulewire_service.pool.supervisor import keep_workers

# When Ray stops on a node, its processes end up to a second apart. A job's loss is told only once
# this actor would have gone too, or the job's second attempt might be given to the same node.
_LOSS_DELAY_SECONDS = 2.0
_METERS_SECONDS = 0.5
_PROGRESS_SECONDS = 0.25
_REQUESTS = json.Decoder(messages.Request)


class _JobState:
    def __init__(self, number: int) -> None:
        self.number = number
        self.objects: dict[str, tuple[ObjectInfo, Payload]] = {}  # that it may fetch
        self.replies: asyncio.Queue[Fetch | Outcome] = asyncio.Queue()  # for the server
        self.answers: asyncio.Queue[Failure | None] = asyncio.Queue()  # to each `Fetch`
        self.allowance: Allowance | None = None


class NodeActor:
    def __init__(self) -> None:
        self._workers: dict[str, LocalWorker] = {}
        self._jobs: dict[str, _JobState] = {}  # by worker
        self._objects: dict[str, StoredObject] = {}  # copied from Ray's store, until released
        self._changed = asyncio.Event()
        self._running = contextlib.AsyncExitStack()  # until this process ends

    async def start(self, document: str, cores: int) -> str | None:
        """Gives the reason, if this node can have no workers."""
        logs.configure("text", "warning")  # Ray forwards the lines, and the server logs them
        system.allow_many_files()
        server = json.decode(document)
        try:
            if server["version"] != (own := version("joulewire")):
                raise UnsupportedError(f"it has joulewire {own}; install {server['version']}")
            # A node's own variables win, and the defaults follow its own memory and home.
            flags = {
                name: value
                for name, value in server["settings"].items()
                if not os.environ.get(f"JOULEWIRE_{name.upper()}")
            }
            chosen = settings.load(**flags | {"listen_host": "localhost", "log_format": "text"})
            self._memory = SharedMemory(chosen.max_inflight_bytes // 2)
            spawn = partial(LocalWorker, Config.of(chosen), self._memory)
            self._ledger = await self._running.enter_async_context(
                keep_workers(chosen, cores, spawn, self._add, self._remove)
            )
        except JoulewireError as error:
            return str(error)
        return None

    async def next_state(self) -> bytes:
        """Answers once the workers have changed, or the meters or a profile's progress may have."""
        profiling = any(worker.progress for worker in self._workers.values())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PROGRESS_SECONDS if profiling else _METERS_SECONDS):
                await self._changed.wait()
        self._changed.clear()
        workers = {
            key: messages.WorkerState(worker.pid, worker.ready, worker.progress)
            for key, worker in self._workers.items()
        }
        return json.encode(
            messages.NodeState(workers, self._ledger.describe(), self._ledger.take_metered())
        )

    async def relay(self, document: bytes, payloads: list[Payload]) -> tuple[bytes, list[Payload]]:
        """A `Request` in, and its `Response` out, unless it is one that has none."""
        request = _REQUESTS.decode(document)
        action, state = request.action, self._jobs.get(request.worker)
        if isinstance(action, messages.Start):
            state = self._jobs[request.worker] = _JobState(request.job)
        if state is None or state.number != request.job:
            return b"", []
        if isinstance(action, messages.Abandon):
            state.allowance = action.allowance
            if worker := self._workers.get(request.worker):
                worker.abandon(action.allowance)
            return b"", []
        given = payloads[len(payloads) - len(request.objects) :]
        for shared, payload in zip(request.objects, given, strict=True):
            state.objects[shared.asked_as] = shared.info, payload
        if isinstance(action, messages.Start):
            await self._start_job(request.worker, state, action, payloads[0])
        else:
            state.answers.put_nowait(action if isinstance(action, Failure) else None)

        reply = await state.replies.get()
        if isinstance(reply, Fetch):
            return json.encode(messages.Response(request.job, reply)), []
        del self._jobs[request.worker]
        result, buffers, usage, energy = reply
        try:
            outputs = [await pack(buffer.data) for buffer in buffers]
        except JoulewireError as error:
            result, outputs = Failure.of(error), []
        lost = isinstance(result, Failure) and result.code == WorkerLostError.code
        if lost and not state.allowance:
            await asyncio.sleep(_LOSS_DELAY_SECONDS)
        finished = messages.Finished(result, usage, energy)
        return json.encode(messages.Response(request.job, finished)), outputs

    async def release(self, key: str) -> None:
        self._objects.pop(key, None)
        for worker in self._workers.values():
            worker.forget(key)

    async def _start_job(
        self, worker_id: str, state: _JobState, start: messages.Start, body: Payload
    ) -> None:
        try:
            job = Job(
                start.task, await unpack(body, self._memory), partial(self._fetch, state), _ok
            )
            if (worker := self._workers.get(worker_id)) is None:
                raise WorkerLostError("the worker died before the job began")
        except JoulewireError as error:
            state.replies.put_nowait(Outcome.unmetered(error))
            return
        worker.start(job, start.seconds_left, start.crowded, state.replies.put_nowait)
        if state.allowance:
            worker.abandon(state.allowance)
        if isinstance(start.task, ProfileTask):
            asyncio.get_running_loop().call_soon(self._changed.set)

    async def _fetch(self, state: _JobState, keys: Sequence[str]) -> list[StoredObject]:
        if missing := tuple(key for key in keys if key not in state.objects):
            state.replies.put_nowait(Fetch(missing))
            if refusal := await state.answers.get():
                raise refusal.error()
        found = []
        for info, payload in [state.objects[key] for key in keys]:
            if (stored := self._objects.get(info.key)) is None:
                copy = StoredObject(info, await unpack(payload, self._memory))
                self._memory.pin([copy])
                stored = self._objects.setdefault(info.key, copy)
            found.append(stored)
        return found

    def _add(self, worker: LocalWorker) -> None:
        self._workers[secrets.token_hex(8)] = worker
        self._changed.set()

    def _remove(self, worker: LocalWorker) -> None:
        self._workers = {key: other for key, other in self._workers.items() if other is not worker}
        self._changed.set()


def _ok(size: int) -> None:
    """The server counts a reply's bytes when they reach it."""
