"""What the server, its driver and the nodes say to each other.

A node replies to `Start`, `Provide` and `Failure`: with `Fetch` if its worker needs an object that
the node has not been given for this job, and otherwise with `Finished`.
"""

from typing import TypeAlias

from msgspec import Struct

from joulewire_service.messages.channel import Fetch, ObjectInfo, Ready
from joulewire_service.messages.results import Failure, Result
from joulewire_service.messages.tasks import Task
from joulewire_service.messages.usage import Energy, Metered, MeterStatus, Usage
from joulewire_service.pool.interface import Allowance
from joulewire_service.profiling.driver import Progress


class _Message(Struct, tag=True, frozen=True):
    pass


class SharedObject(Struct, frozen=True):
    asked_as: str  # its key, or the digest of a constant that it owns
    info: ObjectInfo
    upload: bool  # whether its bytes come with this request, since the driver lacks them


class Start(_Message, frozen=True):
    task: Task
    seconds_left: float
    crowded: bool


class Provide(_Message, frozen=True):
    """Answers a `Fetch` with the request's objects. A `Failure` refuses it."""


class Abandon(_Message, frozen=True):
    allowance: Allowance


class Request(_Message, frozen=True):
    """About one worker's job. Its buffers are the body of a `Start`, and then the uploads."""

    node: str
    worker: str
    job: int
    action: Start | Provide | Failure | Abandon
    objects: tuple[SharedObject, ...] = ()


class Release(_Message, frozen=True):
    """The server no longer has this object."""

    key: str


class Finished(_Message, frozen=True):
    result: Result
    usage: Usage | None = None
    energy: Energy | None = None


class Response(_Message, frozen=True):
    job: int
    reply: Fetch | Finished


class WorkerState(Struct, frozen=True):
    pid: int
    ready: Ready
    progress: Progress | None


class NodeState(Struct, frozen=True):
    workers: dict[str, WorkerState]
    meters: list[MeterStatus]
    metered: list[Metered]  # since the last state


class NodeChanged(_Message, frozen=True):
    node: str
    state: NodeState | None  # None if the node is gone


class Heartbeat(_Message, frozen=True):
    node_count: int


ToDriver: TypeAlias = Request | Release
FromDriver: TypeAlias = Response | NodeChanged | Heartbeat
