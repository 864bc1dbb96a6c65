"""What a task ends in. Its buffers, such as a reply's data, travel beside it."""

from typing import Any, NamedTuple, Self, TypeAlias

from msgspec import UNSET, Raw, Struct, UnsetType

from joulewire_protocol.errors import JoulewireError, from_code
from joulewire_protocol.options import ExecutorName, Precision
from joulewire_protocol.reports import Checked
from joulewire_protocol.tensors import DTYPE_NAMES, DTYPES, DtypeName, Shape, TensorType
from joulewire_service.messages.tasks import Compared
from joulewire_service.messages.usage import Device, Usage

NULL = Raw(b"null")


class Port(Struct, frozen=True, omit_defaults=True):
    """A program's input or output. A model's dimension may be a symbol, or None if it is free."""

    name: str | None = None
    aliases: tuple[str, ...] | None = None
    dtype: DtypeName | None = None
    shape: tuple[int | str | None, ...] | None = None


class Description(Struct, frozen=True):
    """A program, as `GET /v1/programs/NAME` gives it and the data directory stores it."""

    digest: str
    etag: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    nodes: int
    signature: Any = UNSET  # a graph's, as JSON values
    model: str | UnsetType = UNSET  # an ONNX model's inputs and outputs, as text
    version: str | UnsetType = UNSET  # of a model in the operator's repository
    max_batch_size: int | UnsetType = UNSET  # if its rows are declared independent
    owner: str | UnsetType = UNSET  # of a named program, unless that is the administrator


class TensorInfo(Struct, tag=True, frozen=True):
    """A resident tensor, whose buffer is row-major."""

    id: str
    dtype: DtypeName
    shape: Shape

    @classmethod
    def of(cls, tensor_id: str, tensor: TensorType) -> Self:
        return cls(tensor_id, DTYPE_NAMES[tensor.dtype], tensor.shape)

    @property
    def key(self) -> str:
        return self.id

    @property
    def type(self) -> TensorType:
        return TensorType(DTYPES[self.dtype], self.shape)


class Work(Struct, frozen=True):
    flops: int | None
    memory_bytes: int | None
    payload_bytes: int


class _Result(Struct, tag=True, frozen=True, omit_defaults=True):
    pass


class Failure(_Result, frozen=True):
    code: str
    message: str

    @classmethod
    def of(cls, error: JoulewireError) -> Self:
        return cls(error.code, str(error).encode(errors="backslashreplace").decode())

    def error(self) -> JoulewireError:
        return from_code(self.code, self.message)


class Inspection(_Result, frozen=True):
    description: Description
    constants: tuple[str, ...] = ()  # the digests of those that the upload carries
    missing_constants: tuple[str, ...] = ()


class RunResult(_Result, frozen=True):
    executor: ExecutorName
    work: Work
    slots: Raw = NULL  # the "tensors" of a bundle's header, as JSON
    kept: tuple[TensorInfo, ...] = ()
    fallback: str | None = None
    transfer_seconds: float = 0.0
    # Loading, compiling and the first-use check, which the same call will not need again.
    one_off_seconds: float = 0.0
    exact_work: bool = True  # False if loops or branches make the work depend on the values
    provisional: bool = False  # True if the same call may be far faster once it is compiled
    follows_types: bool = True  # False if the graph itself depends on the values
    notes: tuple[str, ...] = ()
    verification: Raw = NULL  # as JSON
    checked: Checked | None = None
    check_results: tuple[str, ...] = ()  # of the comparisons with the reference that it made
    inspection: Inspection | None = None  # of a graph in the body; the last buffer is its bundle


class GroupedCall(NamedTuple):
    result: RunResult | Failure
    usage: Usage
    buffer_count: int


class GroupResult(_Result, frozen=True):
    calls: list[GroupedCall]  # the first of the group's, and at least one


class BatchResult(_Result, frozen=True):
    runs: tuple[RunResult, ...]
    buffer_counts: tuple[int, ...]  # of each run
    compared: Compared


class DependentRows(_Result, frozen=True):
    """A batch showed that the program's rows are not independent."""

    reason: str


class DecodedOip(_Result, frozen=True):
    json_bytes: int


class Trial(_Result, frozen=True):
    """A profile's candidate, warmed up."""

    device: Device
    error: str  # against the float64 reference; text, since JSON has no infinity or NaN
    flops: int | None
    seconds: float  # of one warm call


class ProfileBegun(_Result, frozen=True):
    executors: tuple[ExecutorName, ...]  # those that are to be measured
    notes: tuple[str, ...]
    as_native: tuple[Precision, ...] = ()  # the precisions that change nothing in this call


class StepDone(_Result, frozen=True):
    pass


class ProfileResult(_Result, frozen=True):
    profile: Raw  # as JSON


Result: TypeAlias = (
    Failure | Inspection | RunResult | GroupResult | BatchResult | DependentRows | DecodedOip
    | ProfileBegun | Trial | StepDone | ProfileResult
)  # fmt: skip
