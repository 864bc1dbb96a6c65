"""A job's place in the queue, and what its caller gets when it has finished."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from joulewire_protocol.errors import JoulewireError
from joulewire_service.messages.tasks import ProfileTask
from joulewire_service.pool.interface import Job, Outcome, Worker
from joulewire_service.server.batching import Rows
from joulewire_service.server.context import RequestContext
from joulewire_service.server.grouping import GroupKey
from joulewire_service.server.run_time_estimates import Workload
from joulewire_service.server.stores.users import User


class Finished(NamedTuple):
    outcome: Outcome  # never a `Failure`, which is raised instead
    node: str
    attempts: int
    queue_seconds: float
    batch_size: int = 1  # the calls that shared its run
    batch_rows: int = 0  # their rows, if there were several


@dataclass(eq=False, slots=True)
class Entry:
    job: Job
    workload: Workload | None
    context: RequestContext
    user: User
    deadline: float
    answer: asyncio.Future[Finished]  # once it is done, nobody waits for the job any more
    on_late: Callable[[Outcome], None] | None
    since: float  # when it was queued or, once it has a worker, started
    rows: Rows | None  # None if it must run alone
    only_on: Worker | None
    group: GroupKey | None = None  # None if it must be sent alone
    timer: asyncio.TimerHandle | None = None  # for its deadline
    extension_seconds: float = 0.0  # by which its deadline has been put back
    held: bool = False  # while it waits for others to fill its batch
    worker: Worker | None = None
    attempts: int = 0
    losses: int = 0  # of the workers that it was on
    queue_seconds: float = 0.0
    # A profile needs its whole machine. These workers are still on the job that they had when it
    # came. Until there are none, others may go first, so that it makes nobody wait for a long job.
    behind: set[Worker] = field(default_factory=set)

    @property
    def timeout_seconds(self) -> float:
        return self.context.timeout_seconds

    @property
    def exclusive(self) -> bool:
        return type(self.job.task) is ProfileTask

    def fail(self, error: JoulewireError) -> None:
        if not self.answer.done():
            self.answer.set_exception(error)
