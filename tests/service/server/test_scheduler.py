"""The scheduler's choices, with workers that finish when a test says so."""

import asyncio
import time
from pathlib import Path

import pytest

from joulewire_protocol.errors import DeadlineError, WorkerLostError
from joulewire_service import settings
from joulewire_service.messages import tasks
from joulewire_service.messages.channel import Ready
from joulewire_service.messages.results import RunResult, Work
from joulewire_service.messages.usage import CPU, Usage, Window
from joulewire_service.pool.interface import Job, Outcome
from joulewire_service.pool.shared_memory import Buffer
from joulewire_service.server import run_time_estimates, telemetry
from joulewire_service.server.accounts.accounts import Accounts
from joulewire_service.server.byte_budget import ByteBudget
from joulewire_service.server.context import RequestContext
from joulewire_service.server.run_time_estimates import RunTimes, Workload
from joulewire_service.server.scheduler import Scheduler
from joulewire_service.server.stores.database import Database
from joulewire_service.server.stores.users import User


class FakeWorker:
    node, alive, ready = "node", True, Ready(CPU, ("native",), None)

    def __init__(self):
        self.started, self.allowances, self.imported_seconds = [], [], 0

    def start(self, job, seconds_left, crowded, on_done):
        self.started.append(job.task.request_id)
        self.on_done = on_done

    def import_seconds(self, since):
        return self.imported_seconds

    def abandon(self, allowance):
        self.allowances.append(allowance)

    def finish(self, seconds, exact=True, provisional=False):
        result = RunResult("xla", Work(0, 0, 0), exact_work=exact, provisional=provisional)
        self.on_done(Outcome(result, [], Usage(CPU, Window(0, seconds, seconds)), None))


class Box:
    def __init__(self):
        self.settings = settings.load()
        accounts = Accounts(self.settings, Database(Path("/nowhere/accounts"), "", "wal"))
        self.scheduler = Scheduler(self.settings, lambda size: Buffer.of(bytearray(size)), accounts)
        self.worker, self.user = FakeWorker(), User("ada")
        self.scheduler.add(self.worker)

    async def submit(self, name, timeout, body=b"x"):
        context = RequestContext(self.settings, ByteBudget(1), self.user)
        context.set_timeout(timeout)
        task = tasks.RunTask(name, "f", "bundle", tasks.KeepReply())
        job, workload = (
            Job(task, Buffer.of(body), None, None),
            Workload("f", True, memoryview(body)),
        )

        async def call():
            return await self.scheduler.wait(self.scheduler.enqueue(job, context, workload))

        answer = asyncio.create_task(call())
        await asyncio.sleep(0)
        return answer

    async def measure(self, seconds, **options):
        for _ in range(2):
            answer = await self.submit("measured", 1000)
            self.worker.finish(seconds, **options)
            await answer
        self.worker.started.clear()


@pytest.fixture(autouse=True)
def records(monkeypatch):
    recorded = []
    monkeypatch.setattr(telemetry, "record", recorded.append)
    return recorded


def test_a_job_that_cannot_finish_is_refused_and_one_that_might_not_lets_others_pass():
    async def main():
        box = Box()
        await box.measure(100)
        with pytest.raises(DeadlineError, match=r"not started.*took over 80 s; give a longer"):
            await (await box.submit("hopeless", 70))
        names = {"first": 1000, "doubtful": 100, "less doubtful": 110, "safe": 200, "last": 900}
        answers = [await box.submit(*each) for each in names.items()]
        for _ in answers:
            box.worker.finish(100)
        await asyncio.gather(*answers)
        assert box.worker.started == ["first", "safe", "last", "less doubtful", "doubtful"]

    asyncio.run(main())


def test_a_loop_s_length_condemns_only_the_same_inputs():
    async def main():
        box = Box()
        await box.measure(100, exact=False)
        with pytest.raises(DeadlineError, match="not started"):
            await (await box.submit("same", 10))
        other = await box.submit("other", 10, body=b"y")
        box.worker.finish(1, exact=False)
        assert (await other).attempts == 1

    asyncio.run(main())


def test_runs_that_have_not_been_compiled_yet_condemn_nothing():
    async def main():
        box = Box()
        await box.measure(100, provisional=True)
        hurried = await box.submit("hurried", 10)
        box.worker.finish(1)
        assert (await hurried).attempts == 1

    asyncio.run(main())


@pytest.mark.parametrize("imported_seconds", [0.01, 1000])
def test_a_worker_s_imports_put_deadlines_back_by_their_length(imported_seconds):
    async def main():
        box = Box()
        box.worker.imported_seconds = imported_seconds
        answers = [await box.submit(name, 0.5) for name in ("running", "queued")]
        done, _ = await asyncio.wait(answers, timeout=1 if imported_seconds > 1 else None)
        if imported_seconds < 1:
            assert [type(each.exception()) for each in done] == [DeadlineError] * 2
        else:
            for answer in answers:
                box.worker.finish(0)
                assert (await answer).attempts == 1

    asyncio.run(main())


def test_a_late_job_is_answered_at_once_may_finish_and_is_recorded(records):
    async def main():
        box = Box()
        late, waiting = await box.submit("late", 0.01), await box.submit("waiting", 1000)
        with pytest.raises(DeadlineError, match="while it ran"):
            await late
        assert box.worker.allowances == [(0.01, box.settings.timeout_seconds)]
        assert box.worker.started == ["late"]
        box.worker.finish(1)
        box.worker.finish(1)
        await waiting

    asyncio.run(main())
    assert [(each.task.request_id, each.abandoned) for each in records] == [
        ("late", True),
        ("waiting", False),
    ]


def test_each_attempt_of_a_lost_job_is_recorded(records):
    async def main():
        box = Box()
        answer = await box.submit("doomed", 1000)
        for _ in range(2):
            box.worker.on_done(Outcome.unmetered(WorkerLostError("the worker died")))
        with pytest.raises(WorkerLostError, match="second attempt"):
            await answer

    asyncio.run(main())
    assert [each.result.code for each in records] == ["worker_lost"] * 2


def test_a_measurement_expires_so_that_a_refused_kind_is_tried_again():
    times, workload = RunTimes(), Workload("f", True, memoryview(b""))
    times.add(workload, 2.0, 2.0, general=True)
    now = time.monotonic()
    assert times.estimate(workload, now) == (1.0, 2.5)
    assert times.estimate(workload, now + run_time_estimates._MEMORY_SECONDS + 1) is None
