"""The report that comes back with every result."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from joulewire_protocol.comparison import Verification
from joulewire_protocol.options import ExecutorName, Precision

Method = Literal["measured", "attributed", "modelled", "unavailable"]

PAYLOAD_NANOJOULES_PER_BYTE = 0.05


class Part(BaseModel):
    # Unknown fields are ignored, so that an older SDK can read a newer server's reports.
    model_config = ConfigDict(frozen=True, defer_build=True)


class Timing(Part):
    queue_seconds: float
    compile_seconds: float
    run_seconds: float
    transfer_seconds: float
    total_seconds: float


class Work(Part):
    flops: int
    memory_bytes: int
    payload_bytes: int


class Component(Part):
    source: str
    method: Method
    joules: float | None
    low_joules: float | None
    high_joules: float | None
    # The two parts of `joules`; None where there is only a model, which does not tell them apart.
    idle_joules: float | None = None
    dynamic_joules: float | None = None


class Energy(Part):
    joules: float | None
    low_joules: float | None
    high_joules: float | None
    method: Method
    compile_joules: float | None
    verify_joules: float | None
    payload_estimate_nanojoules: float
    components: tuple[Component, ...] = ()
    notes: tuple[str, ...] = ()


class Report(Part):
    id: str
    program: str
    executor: ExecutorName
    fallback: str | None
    device: str
    node: str
    attempts: int
    precision: Precision
    timing: Timing
    work: Work
    energy: Energy
    verification: Verification | None
