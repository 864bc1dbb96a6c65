"""Chooses an executor for a call, and keeps a bounded cache of what it compiled."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cachetools import LRUCache

from joulewire_protocol.errors import LimitError, UnsupportedError
from joulewire_protocol.graph import Block
from joulewire_protocol.graph.cost import Cost, estimate
from joulewire_protocol.graph.rewrites.precision import with_precision
from joulewire_protocol.graph.rewrites.storage import taking_storage
from joulewire_protocol.options import ExecutorChoice, ExecutorName, Precision
from joulewire_protocol.reports import Checked
from joulewire_protocol.tensors import TensorType
from joulewire_service import system
from joulewire_service.messages.config import Config
from joulewire_service.messages.usage import CPU, Device, Stopwatch, Window
from joulewire_service.worker.auto_policy import AutoPolicy
from joulewire_service.worker.executors import DeviceFullError, Executable, Executor
from joulewire_service.worker.executors.reference import ReferenceExecutor
from joulewire_service.worker.executors.registry import (
    Executors,
    RegisteredExecutor,
    loaded_from_disk,
)
from joulewire_service.worker.input_binding import Call
from joulewire_service.worker.process_interface import Host

_CACHED_NODES = 256_000
_NODES_PER_PLAN = 2000  # so that at most 128 small ones are kept
_IMPORT_SECONDS = 5.0  # ample for JAX
# The reference stores what xla fuses away, so `auto` picks it only if all workers could at once.
_REFERENCE_MEMORY_SHARE = 1 / 8


@dataclass
class CheckState:
    """How an executable stands with the reference."""

    checked: Checked | None = None
    budget_seconds: float = 0.0  # what is left for its first-use check; 0 if none is due


class Plan(NamedTuple):
    executor_name: ExecutorName
    executor: Executor
    device: Device
    executable: Executable
    fallback: str | None
    check: CheckState
    block: Block  # at its precision, and taking the call's arrays as they are
    outputs: list[TensorType]
    cost: Cost


@dataclass
class Candidates:
    """The plans for one graph, with its types and options. Each is compiled when first needed."""

    choice: ExecutorChoice
    precision: Precision
    block: Block
    outputs: list[TensorType]
    cost: Cost
    weight: int
    policy: AutoPolicy | None = None  # while `auto` has two executors to choose from on a CPU
    preferred: Plan | None = (
        None  # the named executor's; for `auto`, xla's unless that is ruled out
    )
    reference: Plan | None = None  # which the policy can stop


class _Mismatch(NamedTuple):
    checked: Checked | None
    fallback: str


class Planner:
    def __init__(self, executors: Executors, config: Config, host: Host) -> None:
        self._registry, self._config, self._host = executors, config, host
        self.executors, self._cores = executors.by_name, system.cpu_count()
        self.last_device = CPU  # that a plan ran on, for the usage of a task that fails
        self._cache: LRUCache[tuple[Any, ...], Candidates] = LRUCache(
            _CACHED_NODES, lambda each: each.weight
        )
        self._mismatches: dict[object, _Mismatch] = {}  # these outlive their plans

    def plan(self, call: Call, choice: ExecutorChoice, precision: Precision) -> Plan:
        """The preferred plan, whether or not compiling it would pay."""
        return self.preferred(call, self.candidates(call, choice, precision)[0])[0]

    def candidates(
        self, call: Call, choice: ExecutorChoice, precision: Precision
    ) -> tuple[Candidates, Window | None]:
        """Like the methods below, it also gives the time that it took, unless all was ready."""
        key = _subject(call, precision), choice, *call.orders.items()
        if (found := self._cache.get(key)) is not None:
            return found, None
        self._host.begin_preparing()
        stopwatch = Stopwatch()
        self._cache[key] = found = self._analyse(call, choice, precision)
        return found, stopwatch.stop()

    def choose(
        self, call: Call, candidates: Candidates, seconds_left: float
    ) -> tuple[Plan, Window | None]:
        """The plan that the policy wants for the next run."""
        reason = candidates.policy and candidates.policy.choose(
            seconds_left,
            compiled=candidates.preferred is not None,
            import_seconds=0.0 if self._registry.xla_is_open else _IMPORT_SECONDS,
        )
        if not reason:
            return self.preferred(call, candidates)
        plan, preparing = candidates.reference, None
        if plan is None:
            assert candidates.policy
            self._host.begin_preparing()
            stopwatch, stoppable = Stopwatch(), ReferenceExecutor(candidates.policy.checkpoint)
            plan = _compile_on(self.executors["reference"], call, candidates, compiler=stoppable)
            preparing = stopwatch.stop()
        candidates.reference = plan if plan.fallback == reason else plan._replace(fallback=reason)
        return candidates.reference, preparing

    def preferred(self, call: Call, candidates: Candidates) -> tuple[Plan, Window | None]:
        if candidates.preferred is not None:
            return candidates.preferred, None
        self._host.begin_preparing()
        stopwatch = Stopwatch()
        candidates.preferred = plan = self._compile(call, candidates)
        if plan.executor_name == "reference":
            candidates.policy = candidates.reference = None
        return plan, stopwatch.stop()

    def distrust(
        self, call: Call, precision: Precision, checked: Checked | None, fallback: str
    ) -> None:
        """From now on, `auto` gives such calls to the reference."""
        subject = _subject(call, precision)
        self._mismatches[subject] = _Mismatch(checked, fallback)
        for key in [key for key in self._cache if key[0] == subject]:
            if key[1] == "auto":
                del self._cache[key]
            elif key[1] != "reference" and (plan := self._cache[key].preferred):
                plan.check.checked, plan.check.budget_seconds = checked, 0.0

    def _analyse(self, call: Call, choice: ExecutorChoice, precision: Precision) -> Candidates:
        first = self._executors_for(choice)[0]
        _require_precision(first, precision)
        types = call.graph.bind(call.types[: len(call.graph.inputs)])
        outputs = [types[number] for number in call.graph.outputs]
        block = with_precision(call.graph, call.types, precision)
        cost = estimate(block, call.types)
        self._config.check("memory_bytes", cost.peak_bytes, "the job's estimated peak memory")
        weight = min(sum(1 for _ in block.walk()) + _NODES_PER_PLAN, _CACHED_NODES)
        found = Candidates(choice, precision, block, outputs, cost, weight)
        if (
            choice == "auto"
            and first.device.kind == "cpu"
            and cost.peak_bytes <= _REFERENCE_MEMORY_SHARE * self._config.memory_bytes
            and not self._why_not_compile(call, found)
        ):
            found.policy = AutoPolicy(cost, self._cores)
        return found

    def _executors_for(self, choice: ExecutorChoice) -> list[RegisteredExecutor]:
        return list(self.executors.values()) if choice == "auto" else [self.executors[choice]]

    def _why_not_compile(self, call: Call, candidates: Candidates) -> str | None:
        """What keeps `auto` on the reference for good."""
        if mismatch := self._mismatches.get(_subject(call, candidates.precision)):
            return mismatch.fallback
        cost, most_seconds = candidates.cost, self._config.max_compile_seconds
        if cost.compile_seconds > max(most_seconds, cost.presumed_reference_seconds):
            return (
                f"xla would need about {cost.compile_seconds:.0f} s to compile this graph; see "
                "the report's notes for loops that were unrolled, or ask for executor xla"
            )
        return self._registry.xla_problem

    def _compile(self, call: Call, candidates: Candidates) -> Plan:
        *compilers, last_resort = self._executors_for(candidates.choice)
        mismatch = self._mismatches.get(_subject(call, candidates.precision))
        checked = mismatch.checked if mismatch and candidates.choice != "reference" else None
        fallback = self._why_not_compile(call, candidates) if compilers else None
        for each in [] if fallback else compilers:
            try:
                return _compile_on(each, call, candidates, checked)._replace(fallback=fallback)
            except DeviceFullError:
                raise
            except (UnsupportedError, LimitError) as error:
                fallback = f"{error!s:.500}"
        return _compile_on(last_resort, call, candidates, checked)._replace(fallback=fallback)


def _compile_on(
    each: RegisteredExecutor,
    call: Call,
    candidates: Candidates,
    checked: Checked | None = None,
    compiler: Executor | None = None,
) -> Plan:
    block, cost, state = candidates.block, candidates.cost, CheckState(checked)
    as_stored = _as_stored(block, call)
    each.load(block)  # an import is no part of the check's budget
    stopwatch = Stopwatch()
    compiled = (compiler or each.executor).compile(*as_stored)
    if each.name != "reference" and checked is None:
        # Code from the disk loads at once, but may never have been checked, or have failed.
        least_seconds = cost.compile_seconds if loaded_from_disk(compiled) else 0.0
        state.budget_seconds = max(stopwatch.stop().seconds, least_seconds)
    return Plan(
        each.name,
        each.executor,
        each.device,
        compiled,
        None,
        state,
        block,
        candidates.outputs,
        cost,
    )


def _require_precision(registered: RegisteredExecutor, precision: Precision) -> None:
    if precision not in registered.precisions:
        raise UnsupportedError(
            f"this server's {registered.device.name} has no {precision}; "
            f"use one of {', '.join(registered.precisions)}"
        )


def _subject(call: Call, precision: Precision) -> object:
    return call.key, call.types, precision


def _as_stored(block: Block, call: Call) -> tuple[Block, list[TensorType]]:
    """The block and its arguments' types, for transposed inputs that arrive as they are stored."""
    types = list(call.types)
    for index, order in call.orders.items():
        dtype, shape = types[index]
        types[index] = TensorType(dtype, tuple(shape[axis] for axis in order))
    return taking_storage(block, len(types), call.orders) if call.orders else block, types
