"""The queue: which job gets which worker, and what happens at a deadline or a death.

Users take turns, and each one's jobs go in order of arrival, with two exceptions that keep a busy
server answering. A job whose measured runs show that it cannot meet its deadline is refused without
starting. One that might not meet it lets those go first that will. A job that starts takes along
those that can share its run, or its message to the worker.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from joulewire_protocol.errors import BusyError, JoulewireError, QuotaError, WorkerLostError
from joulewire_service.messages.results import Failure, RunResult
from joulewire_service.pool.interface import Allowance, Job, Outcome, Worker
from joulewire_service.pool.shared_memory import Buffer
from joulewire_service.server import admission, deadlines, grouping, metrics
from joulewire_service.server.accounts.accounts import Accounts
from joulewire_service.server.attempts import record_attempt
from joulewire_service.server.batching import Rows
from joulewire_service.server.context import RequestContext
from joulewire_service.server.fair_share import FairShare
from joulewire_service.server.queue_entries import Entry, Finished
from joulewire_service.server.run_time_estimates import Estimate, RunTimes, Workload
from joulewire_service.server.shared_jobs import Share, SharedJob, batch_of, join_with_others
from joulewire_service.server.stores.users import User
from joulewire_service.settings import Settings

_REMEMBERED_KEYS = 4096
_SMALL_JOB_SECONDS = 0.05
_ATTEMPTS = 2  # jobs are pure, so one whose worker dies is tried again
_GONE = "the worker died before the job began"
_LOST_TWICE = (
    " on the job's second attempt too; if this repeats, the job probably needs more memory than "
    "the machine has, or its inputs crash its executor"
)


class Scheduler:
    """Everything here runs on the event loop's thread."""

    def __init__(
        self, settings: Settings, allocate: Callable[[int], Buffer], accounts: Accounts
    ) -> None:
        self.on_added: list[Callable[[Worker], None]] = []
        self._allocate, self._accounts = allocate, accounts
        self._max_queue_length = settings.max_queue_length
        self._prepare_seconds = settings.timeout_seconds
        self._loop = asyncio.get_running_loop()
        self._cached_by: dict[Worker, set[str]] = {}  # the keys that each has used lately
        self._idle: list[Worker] = []  # the one used last is last
        self._running: dict[Worker, Sequence[Entry]] = {}
        self._queue: list[Entry] = []
        self._reserved_nodes: set[str] = set()
        self._run_times, self._shares = RunTimes(), FairShare()
        self._gathering = False
        self.outage: str | None = None

    @property
    def workers(self) -> list[Worker]:
        return [worker for worker in self._cached_by if worker.alive]

    @property
    def queue_length(self) -> int:
        return len(self._queue)

    def busy_since(self, worker: Worker) -> float | None:
        return self._running[worker][0].since if worker in self._running else None

    def entries(self) -> list[Entry]:
        """The jobs that someone waits for."""
        running = (entry for entries in self._running.values() for entry in entries)
        return [entry for entry in (*running, *self._queue) if not entry.answer.done()]

    def cancel(self, entry: Entry, error: JoulewireError) -> None:
        entry.fail(error)
        self._withdraw(entry, None)

    def add(self, worker: Worker) -> None:
        self._cached_by[worker] = set()
        self._idle.insert(0, worker)
        for listener in self.on_added:
            listener(worker)
        self._dispatch()

    def remove(self, worker: Worker) -> None:
        del self._cached_by[worker]
        if worker in self._idle:
            self._idle.remove(worker)
        for entry in [each for each in self._queue if each.only_on is worker]:
            self._queue.remove(entry)
            entry.fail(WorkerLostError(_GONE))
        metrics.WORKER_RESTARTS.inc()
        self._dispatch()

    def set_outage(self, reason: str | None) -> None:
        """While there is a reason why no worker is coming, jobs are refused instead of queued."""
        self.outage = reason
        while reason and self._queue:
            self._queue.pop(0).fail(BusyError(reason))

    def admit(self, user: User) -> None:
        """Refuse a job that is over its user's limits, or would find no room or no worker."""
        if user.removed:
            raise user.removal()
        self._accounts.check_energy(user)
        if self.outage:
            raise BusyError(self.outage)
        if self._queue:
            admission.check_room(user, self._queue, self._max_queue_length)

    def most_calls(self, workload: Workload) -> int:
        """How many such calls may go to a worker together."""
        seconds = self._run_times.fixed_seconds(workload.kind)
        return 1 if seconds is None else grouping.most_calls(seconds, len(workload.body))

    def enqueue(
        self,
        job: Job,
        context: RequestContext,
        workload: Workload | None = None,
        on_late: Callable[[Outcome], None] | None = None,
        *,
        rows: Rows | None = None,
        may_group: bool = False,
        only_on: Worker | None = None,
    ) -> Entry:
        """The caller must `wait` for the job, or `abandon` it.

        `on_late` gets its outcome if that comes when nobody waits any more. One that is `only_on`
        a worker goes before the others.
        """
        if only_on and only_on not in self._cached_by:
            raise WorkerLostError(_GONE)
        user = context.user
        if not context.of:  # which was admitted as a whole
            self.admit(user)
        now, deadline, answer = time.monotonic(), context.deadline, self._loop.create_future()
        entry = Entry(job, workload, context, user, deadline, answer, on_late, now, rows, only_on)
        if refusal := self._refusal(entry, deadlines.estimate(entry, self._run_times, now), now):
            raise refusal
        if entry.exclusive:
            entry.behind.update(self._running)
        if rows and rows.policy.delay_seconds:
            entry.held = True
            delay_seconds = min(rows.policy.delay_seconds, (deadline - now) / 2)
            self._loop.call_later(delay_seconds, self._stop_holding, entry)
        in_company = may_group and (self._running or context.of)
        if in_company and workload and (most := self.most_calls(workload)) > 1:
            entry.group = grouping.GroupKey((user, job.uses, workload.kind), most)
        if not (self._queue or entry.held or entry.group) and (worker := self._free_worker(entry)):
            self._start([entry], worker, now)
        elif entry.group and self._gathering:
            self._shares.arrive(user)
            self._queue.append(entry)
        else:
            self._count_time(now)
            self._shares.arrive(user)
            self._queue.insert(0 if only_on else len(self._queue), entry)
            if entry.group:  # those that have been read with it are queued first
                self._gathering = True
                self._loop.call_soon(self._stop_gathering)
            else:
                self._dispatch()
        if deadline < math.inf:
            entry.timer = self._loop.call_later(deadline - now, self._expire, entry)
        return entry

    async def wait(self, entry: Entry) -> Finished:
        try:
            return await entry.answer
        finally:
            self.abandon(entry)

    def abandon(self, entry: Entry) -> None:
        """Nobody waits for it any more."""
        if entry.answer.cancel() or entry.answer.cancelled():
            self._withdraw(entry, run_seconds=0.0)
        if entry.timer:
            entry.timer.cancel()

    def _stop_gathering(self) -> None:
        self._gathering = False
        self._dispatch()

    def _count_time(self, now: float) -> None:
        """Comes before any change to what runs, unless nobody waits."""
        if self._queue:
            self._shares.count(now, self._workers_held())
        else:
            self._shares.reset(now)

    def _workers_held(self) -> Iterator[tuple[User, float]]:
        for worker, entries in self._running.items():
            held = 1 / len(entries)
            if entries[0].exclusive:
                held = sum(other.node == worker.node for other in self._cached_by)
            yield from ((entry.user, held) for entry in entries)

    def _expire(self, entry: Entry) -> None:
        if not (entry.answer.done() or self._extend_for_imports(entry)):
            entry.fail(deadlines.overdue(entry, has_workers=bool(self.workers)))
            # It may have started late. Only one that needs more than its whole timeout runs away.
            self._withdraw(entry, entry.timeout_seconds)

    def _extend_for_imports(self, entry: Entry) -> bool:
        """What a worker put off importing at its start does not count against a timeout."""
        began = entry.deadline - entry.extension_seconds - entry.timeout_seconds
        workers = [entry.worker] if entry.worker else self.workers
        import_seconds = max((each.import_seconds(began) for each in workers), default=0.0)
        if (more_seconds := import_seconds - entry.extension_seconds) <= 0:
            return False
        entry.deadline, entry.extension_seconds = entry.deadline + more_seconds, import_seconds
        entry.timer = self._loop.call_later(entry.deadline - time.monotonic(), self._expire, entry)
        return True

    def _stop_holding(self, entry: Entry) -> None:
        entry.held = False
        self._dispatch()

    def _withdraw(self, entry: Entry, run_seconds: float | None) -> None:
        """A running job may take that long, or as long as is usual. With None, it is stopped."""
        if entry.worker:
            sharers = self._running[entry.worker]
            if all(each.answer.done() for each in sharers):
                safe_seconds = sum(
                    deadlines.safe_seconds(each, self._run_times, each.since) for each in sharers
                )
                seconds = 0.0 if run_seconds is None else max(run_seconds, safe_seconds)
                allowance = Allowance(seconds, self._prepare_seconds)
                entry.worker.abandon(allowance)
        elif entry in self._queue:
            self._queue.remove(entry)
            self._dispatch()

    def _dispatch(self) -> None:
        while self._queue and self._idle and (chosen := self._choose(now := time.monotonic())):
            entry, worker = chosen
            self._shares.start(entry, self._queue)
            shared = join_with_others(entry, self._queue, self._run_times, now, self._allocate)
            for each in (entries := shared.entries if shared else [entry]):
                self._queue.remove(each)
            self._start(entries, worker, now, shared)

    def _is_small(self, entry: Entry, now: float) -> bool:
        return 0 < deadlines.safe_seconds(entry, self._run_times, now) < _SMALL_JOB_SECONDS

    def _choose(self, now: float) -> tuple[Entry, Worker] | None:
        """The first job that has time enough, or else the one that has the most."""
        doubtful: tuple[Entry, Worker] | None = None
        self._count_time(now)
        for entry in self._shares.order(self._queue, partial(self._is_small, now=now)):
            estimate = deadlines.estimate(entry, self._run_times, now)
            if refusal := self._refusal(entry, estimate, now):
                entry.fail(refusal)
            if entry.answer.done():
                self._queue.remove(entry)
            elif (worker := self._free_worker(entry)) is None:
                if not entry.only_on and entry.behind.isdisjoint(self._running):
                    break
            elif entry.held and not batch_of(entry, self._queue, self._run_times, now)[1]:
                continue
            elif entry.deadline - now >= estimate.safe_seconds:
                return entry, worker
            elif doubtful is None or entry.deadline > doubtful[0].deadline:
                doubtful = entry, worker
        return doubtful

    def _refusal(self, entry: Entry, estimate: Estimate, now: float) -> JoulewireError | None:
        try:
            self._accounts.check_energy(entry.user)
        except QuotaError as refusal:
            return refusal
        if entry.deadline <= now:
            return deadlines.overdue(entry, has_workers=bool(self.workers))
        return deadlines.hopeless(entry, estimate, now)

    def _free_worker(self, entry: Entry) -> Worker | None:
        """Of the free workers that hold the most of what the job uses, the one used last."""
        free = [w for w in reversed(self._idle) if w.alive and w.node not in self._reserved_nodes]
        if entry.only_on:
            return entry.only_on if entry.only_on in free else None
        if entry.exclusive:
            working = {worker.node for worker in self._running}
            free = [worker for worker in free if worker.node not in working]
        uses, cached_by = entry.job.uses, self._cached_by
        if not free or cached_by[free[0]].issuperset(uses):
            return free[0] if free else None
        return max(free, key=lambda worker: len(cached_by[worker].intersection(uses)))

    def _start(
        self,
        entries: Sequence[Entry],
        worker: Worker,
        now: float,
        shared: SharedJob | None = None,
    ) -> None:
        first = entries[0]
        if len(cached := self._cached_by[worker]) > _REMEMBERED_KEYS:
            cached.clear()
        cached.update(first.job.uses)
        crowded = any(other.node == worker.node for other in self._running)
        self._idle.remove(worker)
        self._running[worker] = entries
        if first.exclusive:
            self._reserved_nodes.add(worker.node)
        deadline = first.deadline
        for entry in entries:
            entry.queue_seconds += now - entry.since
            entry.worker, entry.since, entry.attempts = worker, now, entry.attempts + 1
            if entry.deadline == math.inf:
                entry.deadline = now + entry.timeout_seconds
                entry.timer = self._loop.call_later(entry.timeout_seconds, self._expire, entry)
            deadline = min(deadline, entry.deadline)
        job = shared.job if shared else first.job
        worker.start(job, deadline - now, crowded, partial(self._end, worker, shared))

    def _end(self, worker: Worker, shared: SharedJob | None, outcome: Outcome) -> None:
        self._count_time(time.monotonic())
        entries = self._running.pop(worker)
        if entries[0].exclusive:
            self._reserved_nodes.discard(worker.node)
        for waiting in self._queue:
            waiting.behind.discard(worker)
        if worker.alive and worker in self._cached_by:
            self._idle.append(worker)
            if isinstance(outcome.result, RunResult) and outcome.result.kept:
                self._cached_by[worker].update(tensor.id for tensor in outcome.result.kept)
        shares = shared.deal(outcome) if shared else [Share(outcome)]
        retried = [
            e for e, own in zip(entries, shares, strict=False) if self._close(e, worker, own)
        ]
        for untried in entries[len(shares) :]:
            untried.worker, untried.attempts = None, untried.attempts - 1
            retried += [untried] * (not untried.answer.done())
        self._queue[:0] = retried
        self._dispatch()

    def _close(self, entry: Entry, worker: Worker, share: Share) -> bool:
        """Every attempt ends here. True if there is to be another."""
        now, abandoned = time.monotonic(), entry.answer.done()
        record_attempt(entry, worker, share, now, self._accounts, self._run_times)
        outcome, _, calls, rows = share
        result = outcome.result
        entry.worker, entry.since = None, now

        if abandoned:
            if entry.on_late:
                entry.on_late(outcome)
            return False
        if not isinstance(result, Failure):
            entry.answer.set_result(
                Finished(outcome, worker.node, entry.attempts, entry.queue_seconds, calls, rows)
            )
            return False
        lost = result.code == WorkerLostError.code
        entry.losses += lost
        if entry.only_on or not (lost or calls > 1):
            entry.fail(result.error())
        elif entry.losses >= _ATTEMPTS:
            entry.fail(WorkerLostError(f"{result.message}{_LOST_TWICE}"))
        elif self.outage:
            entry.fail(BusyError(self.outage))
        # Whichever call spoilt the others then meets its error alone.
        entry.rows = entry.group = None
        return not entry.answer.done()
