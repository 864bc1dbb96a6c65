"""What an attempt used: the time, as its worker tells it, and the energy charged for that."""

import time
from typing import Literal, NamedTuple

from msgspec import UNSET, Struct, UnsetType

from joulewire_protocol.reports import Method


class Device(NamedTuple):
    kind: Literal["cpu", "gpu", "tpu"]
    name: str
    uuid: str | None = None  # of a GPU, as NVML spells it: "GPU-..." or "MIG-..."


CPU = Device("cpu", "cpu")


class Window(NamedTuple):
    """A stretch of one worker's time, on `time.monotonic`, which a machine's processes share."""

    start: float
    end: float
    cpu_seconds: float  # of all the worker's threads

    @property
    def seconds(self) -> float:
        return self.end - self.start

    def joined(self, earlier: "Window | None") -> "Window":
        if earlier is None:
            return self
        return Window(earlier.start, self.end, earlier.cpu_seconds + self.cpu_seconds)


class Usage(NamedTuple):
    """One job's windows. Only `run` uses `device`; the others are work of the host's CPU."""

    device: Device
    run: Window
    compile: Window | None = None
    verify: Window | None = None


class Component(Struct):
    """Like the SDK's class of this name, as is `Energy`, but far cheaper to make and encode."""

    source: str
    method: Method
    joules: float | None
    low_joules: float | None
    high_joules: float | None
    idle_joules: float | None = None
    dynamic_joules: float | None = None


class Energy(Struct):
    joules: float | None
    low_joules: float | None
    high_joules: float | None
    method: Method
    compile_joules: float
    verify_joules: float
    payload_estimate_nanojoules: float
    components: list[Component]  # the accelerator's, if it was used, and last the host's
    notes: list[str]
    # The host's compiling and checking, with bounds. It is for the accounts, and not in a report.
    overhead: list[Component] | UnsetType = UNSET


class Metered(Struct):
    """What one meter has counted since it was last asked, whether or not a job was charged."""

    devices: tuple[str, ...]  # the names of those that draw through it
    joules: float
    low_joules: float
    high_joules: float


class MeterStatus(Struct):
    """A device's meter or model: whether it is in use, and its detail or the reason why not."""

    source: str
    device: str
    live: bool
    detail: str | None


class Stopwatch:
    def __init__(self) -> None:
        self._start = time.monotonic()
        self._cpu_start = time.process_time()

    def stop(self) -> Window:
        cpu_seconds = time.process_time() - self._cpu_start
        return Window(self._start, time.monotonic(), cpu_seconds)
