"""The one interface through which the server uses a worker, wherever that runs."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

from joulewire_protocol.errors import JoulewireError
from joulewire_service.messages.channel import ObjectInfo, Ready
from joulewire_service.messages.results import Failure, Result
from joulewire_service.messages.tasks import Task
from joulewire_service.messages.usage import Energy, Metered, MeterStatus, Usage
from joulewire_service.pool.shared_memory import Buffer
from joulewire_service.profiling.driver import Progress


@dataclass(eq=False)
class StoredObject:
    """A program or a tensor: the server owns it, and workers fetch it by its key and cache it."""

    info: ObjectInfo
    buffer: Buffer

    @property
    def key(self) -> str:
        return self.info.key


class Job(NamedTuple):
    task: Task
    body: Buffer
    # Answers the worker's fetches. What it gives must last as long as the job.
    fetch: Callable[[Sequence[str]], Awaitable[Sequence[StoredObject]]]
    # Is told the size of each large buffer for the reply, and may refuse it by raising.
    reserve: Callable[[int], None]
    uses: tuple[str, ...] = ()  # the keys that it is known to fetch


class Outcome(NamedTuple):
    """How one attempt at a job ended. Usage and energy are None if its whole node was lost."""

    result: Result
    buffers: list[Buffer]
    usage: Usage | None
    energy: Energy | None

    @classmethod
    def unmetered(cls, error: JoulewireError) -> "Outcome":
        return cls(Failure.of(error), [], None, None)


OnDone: TypeAlias = Callable[[Outcome], None]
OnMetered: TypeAlias = Callable[[str, Sequence[Metered]], None]  # is told a node, and its counts


class Allowance(NamedTuple):
    """How long a job may go on for nobody before its worker is killed, from each phase's start."""

    run_seconds: float
    prepare_seconds: float


class Worker(Protocol):
    """Runs one job at a time. It holds only caches, so killing it loses nothing."""

    node: str
    pid: int
    ready: Ready
    alive: bool
    progress: Progress | None  # of the profile that it is running

    def start(self, job: Job, seconds_left: float, crowded: bool, on_done: OnDone) -> None:
        """Calls `on_done` exactly once, later, even if the worker dies."""

    def abandon(self, allowance: Allowance) -> None:
        """Nobody waits for the job any more. It skips what it can, and is killed if it overruns."""

    def import_seconds(self, since: float) -> float:
        """The time that it has spent since then on imports which it put off at its start."""

    def meters(self) -> list[MeterStatus]: ...


class WorkerRegistry(Protocol):
    """Who a pool tells of its workers."""

    @property
    def workers(self) -> Sequence[Worker]: ...

    @property
    def outage(self) -> str | None: ...

    def add(self, worker: Worker) -> None: ...

    def remove(self, worker: Worker) -> None: ...

    def set_outage(self, reason: str | None) -> None:
        """Say why no worker is coming, or None once one is."""
