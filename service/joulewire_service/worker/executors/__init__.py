"""The two interpreters of a graph, with the interface that they share, and onnxruntime."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from joulewire_protocol.errors import LimitError
from joulewire_protocol.graph import Block
from joulewire_protocol.options import Precision
from joulewire_protocol.tensors import Array, TensorType

# A CPU rounds operands to the 16-bit formats in software: the same error, and no faster.
CPU_PRECISIONS: tuple[Precision, ...] = ("native", "float64", "float32", "bfloat16", "float16")


class DeviceFullError(LimitError):
    """The device's memory ran out, perhaps because it holds other jobs' tensors."""


class Execution(NamedTuple):
    transfer_seconds: float = 0.0  # spent moving data to and from the device
    held: Sequence[Any] = ()  # from a device with memory of its own, the outputs as `hold` gives


class Executable(Protocol):
    def __call__(self, arguments: Sequence[Any], outputs: Sequence[Array]) -> Execution:
        """Run, and fill `outputs`.

        Each argument is a read-only array of any layout, or what `Executor.hold` made of one. The
        outputs are row-major, aligned and full of stale bytes. Once this returns or raises, nothing
        reads the arguments any more. A failed `check` raises `ComputationError`.
        """


class Executor(Protocol):
    def compile(self, block: Block, arguments: Sequence[TensorType]) -> Executable:
        """Do all the work that needs only types. Raises `UnsupportedError` if it cannot run."""

    def hold(self, array: Array) -> Any:
        """An array that will never change, in the form that is cheapest to pass again and again."""
