"""The report that comes back with every result."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from joulewire_protocol.comparison import Verification
from joulewire_protocol.options import Precision
from joulewire_protocol.units import format_bytes, format_flops, format_joules, format_seconds

Method = Literal["measured", "attributed", "modelled", "unavailable"]
Checked = Literal["passed", "failed"]

PAYLOAD_NANOJOULES_PER_BYTE = 0.05
# The `fallback` of a call that `auto` gave to the reference by choice, with nothing amiss.
BY_CHOICE = "auto chose the reference: "
NOT_WORTH_COMPILING = BY_CHOICE + "compiling would not pay yet"
NO_TIME_TO_COMPILE = BY_CHOICE + "the timeout leaves no time to compile"
TIMING_REFERENCE = BY_CHOICE + "it is being timed against xla"
REFERENCE_IS_FASTER = BY_CHOICE + "it runs this faster than xla"
_CHECKS = {
    "passed": "passed: xla agreed with the reference, on this call's inputs or an earlier call's",
    "failed": "failed: xla disagreed with the reference on this program",
}


class Part(BaseModel):
    # Unknown fields are ignored, so that an older SDK can read a newer server's reports.
    model_config = ConfigDict(frozen=True, defer_build=True)


class Timing(Part):
    queue_seconds: float
    compile_seconds: float
    run_seconds: float
    transfer_seconds: float
    total_seconds: float

    def __str__(self) -> str:
        parts = {
            "run": self.run_seconds,
            "compile": self.compile_seconds,
            "queue": self.queue_seconds,
            "transfer": self.transfer_seconds,
        }
        spent = ", ".join(f"{name} {format_seconds(s)}" for name, s in parts.items() if s)
        return format_seconds(self.total_seconds) + (f" ({spent})" if spent else "")


class Work(Part):
    # None from onnxruntime, since counting them for a new shape takes longer than running it.
    flops: int | None
    memory_bytes: int | None
    payload_bytes: int

    def __str__(self) -> str:
        payload = f"{format_bytes(self.payload_bytes)} of payload"
        if self.flops is None or self.memory_bytes is None:
            return payload
        traffic = format_bytes(self.memory_bytes)
        return f"{format_flops(self.flops)}, {traffic} through memory, {payload}"


class Component(Part):
    source: str
    method: Method
    joules: float | None
    low_joules: float | None
    high_joules: float | None
    # The two parts of `joules`; None where there is only a model, which does not tell them apart.
    idle_joules: float | None = None
    dynamic_joules: float | None = None

    def __str__(self) -> str:
        text = f"{self.source}: {_figure(self)}"
        if self.idle_joules is None:
            return text
        idle, dynamic = format_joules(self.idle_joules), format_joules(self.dynamic_joules)
        return f"{text}, {idle} idle + {dynamic} dynamic"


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

    def __str__(self) -> str:
        lines = [_figure(self)]
        # A lone model's line would only repeat the total.
        if len(self.components) > 1 or self.method in ("measured", "attributed"):
            lines += map(str, self.components)
        apart = {"compilation": self.compile_joules, "verification": self.verify_joules}
        if spent := [f"{name} {format_joules(j)}" for name, j in apart.items() if j != 0]:
            lines.append("not included: " + ", ".join(spent))
        return "\n".join([*lines, *self.notes])


class Report(Part):
    id: str
    program: str
    executor: str  # an `ExecutorName`, or a newer server's
    fallback: str | None
    device: str
    node: str
    attempts: int
    precision: Precision
    timing: Timing
    work: Work
    energy: Energy
    verification: Verification | None
    checked: Checked | None = None
    segments: int = 1  # the requests that the SDK's call took
    batch_size: int = 1  # the calls that shared its run
    user: str | None = None  # None from a server that has no users
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        where = f"{self.executor} on {self.device} ({self.node}), {self.precision} precision"
        estimate = format_joules(self.energy.payload_estimate_nanojoules * 1e-9)
        entries = {
            "ran": where + (f", attempt {self.attempts}" if self.attempts > 1 else ""),
            "segments": self.segments if self.segments > 1 else None,
            "batch": f"one of {self.batch_size} calls" if self.batch_size > 1 else None,
            "fallback": self.fallback,
            "checked": self.checked and _CHECKS[self.checked],
            "time": self.timing,
            "work": self.work,
            "energy": self.energy,
            "payload": f"{estimate} at a fixed {PAYLOAD_NANOJOULES_PER_BYTE} nJ per byte; "
            "not the energy used",
            "verify": self.verification,
            "notes": "\n".join(self.notes) or None,
        }
        return "\n".join(
            f"{label:<9} " + str(entry).replace("\n", "\n" + " " * 10)
            for label, entry in entries.items()
            if entry is not None
        )


def _figure(part: Component | Energy) -> str:
    if part.joules is None:
        return part.method
    low, high = format_joules(part.low_joules), format_joules(part.high_joules)
    return f"{format_joules(part.joules)} {part.method} (between {low} and {high})"
