"""Fair turns, with the real scheduler on a clock that jumps to each job's end."""

import asyncio
import heapq
import itertools
import random
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from joulewire_service import settings
from joulewire_service.messages import tasks
from joulewire_service.messages.channel import Ready
from joulewire_service.messages.results import RunResult, Work
from joulewire_service.messages.usage import CPU, Usage, Window
from joulewire_service.pool.interface import Job, Outcome
from joulewire_service.pool.shared_memory import Buffer
from joulewire_service.server import context, run_time_estimates, scheduler, telemetry
from joulewire_service.server.accounts.accounts import Accounts
from joulewire_service.server.byte_budget import ByteBudget
from joulewire_service.server.stores.database import Database
from joulewire_service.server.stores.users import User


class Worker:
    node, alive, ready = "node", True, Ready(CPU, ("native",), None)

    def __init__(self, box):
        self.box = box

    def start(self, job, seconds_left, crowded, on_done):
        name, seconds = job.task.request_id, float(job.task.program)
        self.box.started.append((self.box.now, name, seconds))
        window = Window(self.box.now, self.box.now + seconds, seconds)
        outcome = Outcome(RunResult("xla", Work(0, 0, 0)), [], Usage(CPU, window), None)
        heapq.heappush(self.box.ends, (window.end, next(self.box.numbers), on_done, outcome))

    def abandon(self, allowance):
        pass


class Box:
    def __init__(self, monkeypatch, workers):
        self.now, self.started, self.ends = time.monotonic(), [], []
        self.numbers, self.users, self.callers = itertools.count(), {}, []
        for module in (scheduler, context, run_time_estimates):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(telemetry, "record", lambda record: None)
        self.settings = settings.load(max_queue_length=1000, max_timeout_seconds=1e6)
        accounts = Accounts(self.settings, Database(Path("/nowhere/accounts"), "", "wal"))
        self.scheduler = scheduler.Scheduler(self.settings, None, accounts)
        for _ in range(workers):
            self.scheduler.add(Worker(self))

    def call(self, name, seconds, *, times=1, profile=False):
        """One after another."""

        async def caller():
            for _ in range(times):
                user = self.users.setdefault(name, User(name))
                asked = context.RequestContext(self.settings, ByteBudget(1), user)
                asked.wait_patiently()
                task = tasks.RunTask(name, str(seconds), "bundle", tasks.KeepReply())
                if profile:
                    task = tasks.ProfileTask(name, str(seconds), "bundle", None, seconds)
                workload = run_time_estimates.Workload(seconds, True, memoryview(b""))
                job = Job(task, Buffer.of(b""), None, None)
                await self.scheduler.wait(self.scheduler.enqueue(job, asked, workload))

        self.callers.append(asyncio.create_task(caller()))

    def flood(self, name, seconds, count=200, **options):
        for _ in range(count):
            self.call(name, seconds, **options)

    async def run(self, seconds):
        """Gives the seconds of the jobs that each user began meanwhile."""
        first, until = len(self.started), self.now + seconds
        while True:
            for _ in range(2):
                await asyncio.sleep(0)
            if not self.ends or self.ends[0][0] > until:
                break
            self.now, _, on_done, outcome = heapq.heappop(self.ends)
            on_done(outcome)
        self.now, had = until, Counter()
        for _, name, job_seconds in self.started[first:]:
            had[name] += job_seconds
        return had


@pytest.fixture
def simulate(monkeypatch):
    def run(scenario, workers):
        async def main():
            await scenario(Box(monkeypatch, workers))

        asyncio.run(main())

    return run


@pytest.mark.parametrize("seed", range(10))
def test_a_newcomer_waits_only_for_the_jobs_that_are_running(simulate, seed):
    draw = random.Random(seed)

    async def scenario(box):
        for name in "abc"[: draw.randint(1, 3)]:
            box.flood(name, draw.uniform(1, 5))
        for number in range(3):
            await box.run(draw.uniform(5, 20))
            count = len(box.started)
            box.call(f"new{number}", 0.1)
            await box.run(5)
            assert box.started[count][1] == f"new{number}"

    simulate(scenario, draw.randint(1, 4))


@pytest.mark.parametrize("workers", [1, 3])
def test_users_get_equal_time_whatever_their_jobs_lengths_and_numbers(simulate, workers):
    async def scenario(box):
        box.flood("long", 10)
        await box.run(300)  # which the others cannot claim back
        box.flood("short", 0.5, 20, times=999)
        box.flood("few", 3, 2 * workers, times=999)
        had = await box.run(600)
        assert list(had.values()) == pytest.approx([200 * workers] * 3, rel=0.1)

    simulate(scenario, workers)


def test_one_long_call_after_another_gets_only_its_share(simulate):
    async def scenario(box):
        box.flood("short", 0.5, 5, times=999)
        box.call("long", 10, times=99)
        assert list((await box.run(400)).values()) == pytest.approx([200, 200], rel=0.1)

    simulate(scenario, 1)


def test_a_profile_counts_for_every_worker(simulate):
    async def scenario(box):
        box.flood("runs", 1, 10, times=999)
        box.flood("profiles", 10, profile=True)
        had = await box.run(400)
        assert had["runs"] == pytest.approx(4 * had["profiles"], rel=0.1)

    simulate(scenario, 4)


def test_small_calls_pass_after_a_long_one_but_starve_nobody(simulate):
    async def scenario(box):
        box.call("a", 0.01)
        await box.run(1)
        box.flood("flood", 1)
        for name in "ab":
            box.call(name, 20)
        await box.run(41.5)
        count = len(box.started)
        for name in "ab":
            box.call(name, 0.01, times=999)
        await box.run(5)
        assert [name for _, name, _ in box.started[count:]][:9] == ["a", "b", "flood"] * 3

    simulate(scenario, 1)
