"""Chooses an executor for a call, and keeps a bounded cache of what it compiled."""

from typing import NamedTuple

from cachetools import LRUCache

from joulewire_protocol.errors import UnsupportedError
from joulewire_protocol.graph import Block
from joulewire_protocol.graph.cost import Cost, estimate
from joulewire_protocol.graph.precision import with_precision
from joulewire_protocol.graph.storage import taking_storage
from joulewire_protocol.options import ExecutorChoice, ExecutorName, Precision
from joulewire_protocol.tensors import TensorType
from joulewire_service.engine.calls import Call
from joulewire_service.engine.config import Config
from joulewire_service.executors import Executable, Executor
from joulewire_service.executors.reference import ReferenceExecutor
from joulewire_service.executors.xla import XlaExecutor
from joulewire_service.usage import CPU, Device, Stopwatch, Window

_CACHED_NODES = 256_000
_NODES_PER_PLAN = 2000  # so that at most 128 small ones are kept


class Plan(NamedTuple):
    executor_name: ExecutorName
    executor: Executor
    device: Device
    executable: Executable
    fallback: str | None
    outputs: list[TensorType]
    cost: Cost
    weight: int


class Planner:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.reference = ReferenceExecutor()
        self.xla = XlaExecutor(
            config.device,
            cache_dir=config.data_dir / "compiled",
            cache_bytes=config.max_compile_cache_bytes,
            spare_bytes=config.memory_bytes // 32,
        )
        self._plans: LRUCache[object, Plan] = LRUCache(_CACHED_NODES, lambda plan: plan.weight)

    def plan(
        self, call: Call, choice: ExecutorChoice, precision: Precision
    ) -> tuple[Plan, Window | None]:
        """The plan, and the time that compiling it took unless it was ready."""
        key = call.key, call.types, choice, precision, *call.orders.items()
        if (plan := self._plans.get(key)) is not None:
            return plan, None
        stopwatch = Stopwatch()
        self._plans[key] = plan = self._compile(call, choice, precision)
        return plan, stopwatch.stop()

    def _compile(self, call: Call, choice: ExecutorChoice, precision: Precision) -> Plan:
        self._require_offered(choice, precision)
        types = call.graph.bind(call.types[: len(call.graph.inputs)])
        outputs = [types[number] for number in call.graph.outputs]
        block: Block = call.graph
        if precision != "native":
            block = with_precision(block, call.types, precision)
        cost = estimate(block, call.types)
        self._config.check("memory_bytes", cost.peak_bytes, "the job's estimated peak memory")
        weight = min(sum(1 for _ in block.walk()) + _NODES_PER_PLAN, _CACHED_NODES)
        stored = list(call.types)
        if call.orders:
            block = taking_storage(block, len(stored), call.orders)
        for index, order in call.orders.items():
            dtype, shape = stored[index]
            stored[index] = TensorType(dtype, tuple(shape[axis] for axis in order))

        fallback = None
        if choice == "auto" and cost.compile_seconds > self._config.max_compile_seconds:
            fallback = (
                f"xla would need about {cost.compile_seconds:.0f} s to compile this graph; write "
                "long Python loops with jw.fori_loop or jw.scan, or ask for executor xla"
            )
        elif choice != "reference":
            try:
                executable = self.xla.compile(block, stored)
                return Plan(
                    "xla", self.xla, self.xla.device, executable, None, outputs, cost, weight
                )
            except UnsupportedError as error:
                if choice == "xla":
                    raise
                fallback = f"{error!s:.250}"
        executable = self.reference.compile(block, stored)
        return Plan("reference", self.reference, CPU, executable, fallback, outputs, cost, weight)

    def _require_offered(self, choice: ExecutorChoice, precision: Precision) -> None:
        on_host = choice == "reference" and precision != "tf32"
        if not on_host and precision not in self.xla.precisions:
            raise UnsupportedError(
                f"this server's {self.xla.device.name} has no {precision}; "
                f"use one of {', '.join(self.xla.precisions)}"
            )
