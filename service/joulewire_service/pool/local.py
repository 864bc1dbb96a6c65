"""A worker on this machine: it runs a job on its process, and answers that process's questions."""

import asyncio
import logging
import math
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import assert_never

from msgspec import Raw

from joulewire_protocol.errors import (
    BusyError,
    DeadlineError,
    DeviceLostError,
    JoulewireError,
    WorkerLostError,
)
from joulewire_service.energy import Ledger
from joulewire_service.messages import channel, tasks
from joulewire_service.messages.config import Config
from joulewire_service.messages.results import Failure, GroupResult, ProfileResult, Result
from joulewire_service.messages.usage import Energy, MeterStatus, Usage
from joulewire_service.pool.interface import Allowance, Job, OnDone, Outcome
from joulewire_service.pool.metering import MeteredTask, total
from joulewire_service.pool.process import WorkerProcess
from joulewire_service.pool.shared_memory import Buffer, SharedMemory
from joulewire_service.profiling.driver import Progress, run_profile

log = logging.getLogger(__name__)
_START_SECONDS = 300
_MAX_UNASKED_BYTES = 2**23
# An abandoned job may always run on this long, which is cheaper than replacing its worker.
_GRACE_SECONDS = 3.0
_LONGEST_DRAIN_SECONDS = 60.0
_ABANDONED = Failure.of(DeadlineError("nobody was waiting for the job any more"))


class LocalWorker:
    node = socket.gethostname()
    ready: channel.Ready
    ledger: Ledger  # set by the supervisor, which opens it once it knows the devices

    def __init__(self, config: Config, memory: SharedMemory, environment: Mapping[str, str]):
        self._memory, self._loop = memory, asyncio.get_running_loop()
        self._process = WorkerProcess(
            config, environment, self._on_message, self._on_closing, self._on_exit
        )
        self.pid, self.alive, self.gone = self._process.pid, True, asyncio.Event()
        self.progress: Progress | None = None
        self._greeting: asyncio.Future[channel.Ready | Failure] = self._loop.create_future()
        self._last_allocation: tuple[object, int] = None, 0  # a kind of job, and what it asked for

        self._job: Job | None = None
        self._in_progress: tuple[MeteredTask, OnDone] | None = None  # the job, or one step of it
        self._preparing, self._phase_start = False, 0.0
        self._allowance: Allowance | None = None  # set once the job is abandoned
        self._overrun_timer: asyncio.TimerHandle | None = None
        self._helpers: set[asyncio.Task[None]] = set()
        self._imports: list[tuple[float, float]] = []  # when each began and ended

    async def wait_until_ready(self) -> None:
        await self._process.connect()
        cause = f"was not ready after {_START_SECONDS} s"
        timer = self._loop.call_later(_START_SECONDS, self._process.kill, cause)
        try:
            greeting = await self._greeting
        finally:
            timer.cancel()
        if isinstance(greeting, Failure):
            raise greeting.error()
        self.ready = greeting
        self._memory.on_gone.append(self.forget)

    def start(self, job: Job, seconds_left: float, crowded: bool, on_done: OnDone) -> None:
        self._job, self._allowance = job, None

        def end(outcome: Outcome) -> None:
            self._job = self.progress = None
            if self._overrun_timer:
                self._overrun_timer.cancel()
            on_done(outcome)

        if isinstance(job.task, tasks.ProfileTask):
            self._spawn(self._loop.create_task(self._profile(job.task, job.body, end)))
        else:
            submit = channel.Submit(job.task, seconds_left, crowded)
            self._submit(submit, [job.body, *self._unasked_block(job)], end)

    def abandon(self, allowance: Allowance) -> None:
        if self._job and not self._allowance:
            self._allowance = allowance
            run_end = self._phase_start + allowance.run_seconds
            drain_seconds = min(max(run_end - time.monotonic(), 0.0), _LONGEST_DRAIN_SECONDS)
            self._overrun_timer = self._loop.call_later(
                drain_seconds + _GRACE_SECONDS, self._kill_unless_preparing, allowance
            )

    def import_seconds(self, since: float) -> float:
        now = time.monotonic()
        return sum(max(min(end, now) - max(start, since), 0.0) for start, end in self._imports)

    def meters(self) -> list[MeterStatus]:
        return self.ledger.describe()

    def forget(self, key: str) -> None:
        self._process.send(channel.Forget(key))

    def kill(self) -> None:
        self._process.kill()

    def _kill_unless_preparing(self, allowance: Allowance) -> None:
        """A compile goes on to its end, so that the next such call finds it done."""
        limit_seconds = allowance.prepare_seconds if self._preparing else _GRACE_SECONDS
        if (seconds_left := self._phase_start + limit_seconds - time.monotonic()) > 0:
            self._overrun_timer = self._loop.call_later(
                min(seconds_left, _GRACE_SECONDS), self._kill_unless_preparing, allowance
            )
        else:
            log.warning("killing worker %d, whose job runs on with nobody waiting", self.pid)
            self._process.kill("was killed, since its job ran on with nobody waiting")

    def _unasked_block(self, job: Job) -> list[Buffer]:
        """A job like the last that asked for a block gets one at once, which saves a round trip."""
        kind, size = self._last_allocation
        if size and kind == _kind_of(job):
            with suppress(BusyError):
                job.reserve(size)
                return [self._memory.allocate(size)]
        return []

    def _submit(self, submit: channel.Submit, buffers: Sequence[Buffer], on_done: OnDone) -> None:
        self._in_progress = MeteredTask(self.ledger, self.ready.device, submit.task), on_done
        self._preparing, self._phase_start = False, time.monotonic()
        if self.gone.is_set():
            lost = Failure.of(WorkerLostError("the worker died before the job began"))
            self._loop.call_soon(self._finish, lost, [], None)
        else:
            self._process.send(submit, buffers)

    def _finish(self, result: Result, buffers: list[Buffer], usage: Usage | None) -> None:
        if self._in_progress:
            (metered, on_done), self._in_progress = self._in_progress, None
            on_done(Outcome(result, buffers, *metered.close(result, usage)))

    def _on_message(self, message: channel.FromWorker, buffers: list[Buffer]) -> None:
        match message:
            case channel.Done(result, usage):
                last = result.calls[-1].result if isinstance(result, GroupResult) else result
                if isinstance(last, Failure) and last.code == DeviceLostError.code:
                    self.kill()
                self._finish(result, buffers, usage)
            case channel.Allocate(size):
                self._allocate(size)
            case channel.Fetch(keys):
                self._spawn(self._loop.create_task(self._supply(keys)))
            case channel.Preparing():
                self._preparing, self._phase_start = True, time.monotonic()
            case channel.Prepared():
                self._preparing, self._phase_start = False, time.monotonic()
                self._process.send(_ABANDONED if self._allowance else channel.Proceed())
            case channel.Importing():
                self._imports.append((time.monotonic(), math.inf))
            case channel.Ready() if self._imports:
                self.ready, self._imports[-1] = message, (self._imports[-1][0], time.monotonic())
            case channel.Ready() | Failure():
                if not self._greeting.done():
                    self._greeting.set_result(message)
            case channel.Map():
                raise AssertionError("the process answers this itself")
            case _:
                assert_never(message)

    def _allocate(self, size: int) -> None:
        assert self._job is not None
        if size <= _MAX_UNASKED_BYTES:
            self._last_allocation = _kind_of(self._job), size
        try:
            self._job.reserve(size)
            self._process.send(channel.Proceed(), [self._memory.allocate(size)])
        except JoulewireError as refusal:
            self._process.send(Failure.of(refusal))

    async def _supply(self, keys: Sequence[str]) -> None:
        if self._job is None:  # the process has died meanwhile
            return
        try:
            found = await self._job.fetch(keys)
        except JoulewireError as refusal:
            self._process.send(Failure.of(refusal))
        else:
            supply = channel.Supply(tuple(each.info for each in found))
            self._process.send(supply, [each.buffer for each in found])

    async def _profile(self, task: tasks.ProfileTask, body: Buffer, on_done: OnDone) -> None:
        steps: list[tuple[Usage, Energy]] = []

        async def run_step(step: tasks.ProfileStep) -> tuple[Result, Usage, Energy]:
            if steps and self._allowance and not isinstance(step, tasks.EndProfile):
                raise _ABANDONED.error()
            done: asyncio.Future[Outcome] = self._loop.create_future()
            data = body if isinstance(step, tasks.BeginProfile) else Buffer.of(b"")
            self._submit(channel.Submit(step, 0.0, crowded=False), [data], done.set_result)
            result, _, usage, energy = await asyncio.shield(done)
            assert usage is not None
            assert energy is not None
            steps.append((usage, energy))
            if isinstance(result, Failure):
                raise result.error()
            return result, usage, energy

        def on_progress(progress: Progress) -> None:
            self.progress = progress

        result: Result
        try:
            precisions = self.ready.precisions
            profile = await run_profile(task, self.ledger, run_step, precisions, on_progress)
            result = ProfileResult(Raw(profile.model_dump_json()))
        except JoulewireError as error:
            result = Failure.of(error)
        except Exception:
            log.exception("request %s failed", task.request_id)
            message = f"the profile failed; the log has the cause, under {task.request_id}"
            result = Failure.of(JoulewireError(message))
        with suppress(JoulewireError):
            await run_step(tasks.EndProfile(task.request_id))
        on_done(Outcome(result, [], *total(steps, self.ready.device)))

    def _spawn(self, helper: asyncio.Task[None]) -> None:
        self._helpers.add(helper)
        helper.add_done_callback(self._helpers.discard)

    def _on_closing(self) -> None:
        self.alive = False

    def _on_exit(self, cause: str) -> None:
        lost = Failure.of(WorkerLostError(f"the worker {cause}"))
        with suppress(ValueError):  # it was never ready
            self._memory.on_gone.remove(self.forget)
        self.gone.set()
        if not self._greeting.done():
            self._greeting.set_result(lost)
        self._finish(lost, [], None)


def _kind_of(job: Job) -> object:
    return job.task.program if isinstance(job.task, tasks.RunTask) else None, len(job.body.data)
