"""The conversation between a worker process and the process that started it.

The worker first says `Ready`. Each `Submit` then ends in one `Done`. In between, the worker may ask
questions, each of which gets its answer or a `Failure`. `Forget` may come at any time.
"""

from typing import TypeAlias

from msgspec import Struct

from joulewire_protocol.options import Precision
from joulewire_service.messages.results import Failure, Result, TensorInfo
from joulewire_service.messages.tasks import EngineTask
from joulewire_service.messages.usage import Device, Usage


class ProgramInfo(Struct, tag=True, frozen=True):
    """A program, whose buffer is its upload."""

    key: str
    codec: str
    trusted: bool = False  # by the operator, so that onnxruntime may run it if it is a model


ObjectInfo: TypeAlias = TensorInfo | ProgramInfo


class _Message(Struct, tag=True, frozen=True):
    pass


class Ready(_Message, frozen=True):
    device: Device
    precisions: tuple[Precision, ...]
    xla_problem: str | None  # why the worker has only the reference


class Submit(_Message, frozen=True):
    """Its buffers are the task's body and, perhaps, a block for the reply."""

    task: EngineTask
    seconds_left: float
    crowded: bool  # whether other workers on the machine are busy


class Done(_Message, frozen=True):
    result: Result
    usage: Usage


class Fetch(_Message, frozen=True):
    """Asks for programs, the programs that own constants, or resident tensors: see `Supply`."""

    keys: tuple[str, ...]


class Supply(_Message, frozen=True):
    objects: tuple[ObjectInfo, ...]  # each with one buffer


class Allocate(_Message, frozen=True):
    """Asks for a shared block to write a result in, which comes as the buffer of a `Proceed`."""

    size: int


class Map(_Message, frozen=True):
    """Asks for a block's file descriptor, which comes over a socket of its own."""

    key: str


class Preparing(_Message, frozen=True):
    """The worker has begun to parse or compile, which is worth finishing even past a deadline."""


class Importing(_Message, frozen=True):
    """The worker has begun an import that it put off at its start. Another `Ready` ends it."""


class Prepared(_Message, frozen=True):
    """Asks whether the task is still wanted."""


class Proceed(_Message, frozen=True):
    pass


class Forget(_Message, frozen=True):
    """An object or a block is gone."""

    key: str


ToWorker: TypeAlias = Submit | Supply | Proceed | Failure | Forget
FromWorker: TypeAlias = (
    Ready | Failure | Done | Fetch | Allocate | Map | Preparing | Importing | Prepared
)
