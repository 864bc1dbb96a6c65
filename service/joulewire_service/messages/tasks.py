"""The tasks that a worker can be given. A task's body, such as a request's, travels beside it."""

from typing import Literal, TypeAlias

from msgspec import Struct

from joulewire_protocol.codecs.oip.outputs import Wanted
from joulewire_protocol.options import ExecutorChoice, ExecutorName, Precision, RunOptions

OIP = "oip"  # stands for a codec's name where a body is an Open Inference Protocol request


class KeepReply(Struct, tag=True, frozen=True):
    """The outputs become resident tensors."""


class CodecReply(Struct, tag=True, frozen=True):
    codec: str
    names: tuple[str, ...] = ()  # of the outputs, where they have any


class OipReply(Struct, tag=True, frozen=True):
    wanted: tuple[Wanted, ...]


class ArraysReply(Struct, tag=True, frozen=True):
    """The outputs stay in the worker, as they are: a batch's, until they are dealt out."""


ReplyFormat: TypeAlias = KeepReply | CodecReply | OipReply | ArraysReply
# The inputs of the best batch so far that has been compared with single runs.
Compared: TypeAlias = Literal["none", "equal", "distinct"]


class Tolerances(Struct, frozen=True):
    """How to verify a run. None is the default for the output's dtype."""

    rtol: float | None
    atol: float | None
    max_mismatches: int

    def options(self, precision: Precision) -> RunOptions:
        return RunOptions(
            precision=precision, rtol=self.rtol, atol=self.atol, max_mismatches=self.max_mismatches
        )


class _Task(Struct, tag=True, frozen=True, omit_defaults=True):
    request_id: str


class RunTask(_Task, frozen=True):
    program: str | None  # a built-in's name or a stored program's key; None if the body has a graph
    codec: str
    reply: ReplyFormat
    executor: ExecutorChoice = "auto"
    precision: Precision = "native"
    verify: Tolerances | None = None
    json_bytes: int | None = None  # the size of the JSON that starts an OIP body, if more follows
    numbered_sources: bool = False  # errors name nodes by number, and never quote a source line
    offers_onnxruntime: bool = False  # whether `auto` may pick it: the released SDK cannot read it
    compiles_at_once: bool = False  # `auto` does not wait for a compile to pay


class _Calls(_Task, frozen=True):
    runs: tuple[RunTask, ...]
    extents: tuple[tuple[int, int], ...]  # where each one's body begins and ends

    @property
    def executor(self) -> ExecutorChoice:
        return self.runs[0].executor


class GroupTask(_Calls, frozen=True):
    """Small calls of one program, to be run one after another."""


class BatchTask(_Calls, frozen=True):
    """Calls that differ only in their rows and their replies, as one run."""

    max_rows: int
    compared: Compared


class InspectTask(_Task, frozen=True):
    """Check an uploaded program, and describe it."""

    program: str


class DecodeOipTask(_Task, frozen=True):
    """Inflate an OIP request, and turn its JSON data into binary."""

    encoding: str | None
    json_bytes: int | None


class ProfileTask(_Task, frozen=True):
    """Never reaches a worker process: its pool turns it into the steps below."""

    program: str | None
    codec: str
    tolerance: float | None
    time_limit_seconds: float
    numbered_sources: bool = False
    offers_onnxruntime: bool = False


class BeginProfile(_Task, frozen=True):
    """Hold the body's call for the steps that follow, and compute its float64 result."""

    program: str | None
    codec: str
    limit_seconds: float
    numbered_sources: bool
    offers_onnxruntime: bool


class WarmUp(_Task, frozen=True):
    executor: ExecutorName
    precision: Precision
    limit_seconds: float


class Repeat(_Task, frozen=True):
    executor: ExecutorName
    precision: Precision
    count: int


class EndProfile(_Task, frozen=True):
    pass


ProfileStep: TypeAlias = BeginProfile | WarmUp | Repeat | EndProfile
_Direct: TypeAlias = RunTask | GroupTask | BatchTask | InspectTask | DecodeOipTask
Task: TypeAlias = _Direct | ProfileTask  # a pool's
EngineTask: TypeAlias = _Direct | ProfileStep
