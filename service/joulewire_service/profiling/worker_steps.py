"""The worker's part of a profile: one call, warmed up and repeated as the driver asks."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import get_args

import numpy as np

from joulewire_protocol.buffers import PrivatePool
from joulewire_protocol.errors import DeadlineError, UnsupportedError
from joulewire_protocol.graph.cost import estimate
from joulewire_protocol.graph.rewrites.precision import with_precision
from joulewire_protocol.options import ExecutorName, Precision
from joulewire_protocol.tensors import Array, TensorType
from joulewire_service.messages.config import Config
from joulewire_service.messages.results import ProfileBegun, Trial
from joulewire_service.messages.tasks import BeginProfile, Repeat, WarmUp
from joulewire_service.messages.usage import Stopwatch, Usage
from joulewire_service.profiling.benchmark import MORE_TIME
from joulewire_service.worker.executors.reference import ReferenceExecutor
from joulewire_service.worker.input_binding import Argument, arrays_of, bind
from joulewire_service.worker.onnx_program import ModelProgram
from joulewire_service.worker.planner import Plan, Planner
from joulewire_service.worker.process_interface import Host
from joulewire_service.worker.programs import Program
from joulewire_service.worker.replies import array_in
from joulewire_service.worker.sessions import Sessions

_LONG_CALL_SECONDS = 1.0  # the first call of such a job is as good a guide as a second


class ProfileRun:
    """Holds the call of the profile in progress, and its float64 result."""

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Argument],
        planner: Planner,
        sessions: Sessions,
        pool: PrivatePool,
        config: Config,
        host: Host,
    ) -> None:
        self._program, self._inputs = program, inputs
        self._planner, self._sessions, self._pool = planner, sessions, pool
        self._config, self._host = config, host
        self._expected: list[Array] | None = None
        self._flops: int | None = None

    def begin(self, step: BeginProfile) -> ProfileBegun:
        program, arrays = self._program, arrays_of(self._inputs)
        offered = step.offers_onnxruntime
        self._sessions.choose(program, arrays, "auto", "native", offered=offered)  # may refuse
        executors: list[ExecutorName] = []
        if offered and isinstance(program, ModelProgram) and program.trusted:
            program.outline.require_fit(arrays)
            executors.append("onnxruntime")
        note: str | None
        as_native: tuple[Precision, ...] = ()
        try:
            self._call = bind(program, self._inputs)
        except UnsupportedError as error:
            if not executors:
                raise
            note = f"there is no float64 reference, so the error is unknown: {error!s:.300}"
        else:
            self._host.end_preparing()
            executors += "xla", "reference"
            note = self._compute_expected(step.limit_seconds)
            as_native = self._precisions_as_native()
        return ProfileBegun(tuple(executors), (note,) if note else (), as_native)

    def _precisions_as_native(self) -> tuple[Precision, ...]:
        graph, types = self._call.graph, self._call.types
        others: list[Precision] = [each for each in get_args(Precision) if each != "native"]
        rewritten = {each: with_precision(graph, types, each) for each in others}
        return tuple(
            precision
            for precision, block in rewritten.items()
            if (block.nodes, block.outputs) == (graph.nodes, graph.outputs)
        )

    def _compute_expected(self, limit_seconds: float) -> str | None:
        """Gives a note if there was no time, in which case every error is NaN."""
        call = self._call
        call.graph.bind(call.types[: len(call.graph.inputs)])
        self._planner.executors["reference"].load(call.graph)
        self._flops = estimate(call.graph, call.types).flops
        wide = with_precision(call.graph, call.types, "float64", keep_output_dtypes=False)
        peak_bytes = estimate(wide, call.types).peak_bytes
        self._config.check("memory_bytes", peak_bytes, "the peak memory of the float64 reference")
        expected = self._blank(wide.output_types(call.types))
        try:
            _limited_reference(limit_seconds).compile(wide, call.types)(call.arrays(), expected)
        except DeadlineError:
            return (
                f"the float64 reference did not finish in {limit_seconds:.2g} s, so the errors "
                f"are unknown; {MORE_TIME}"
            )
        self._expected = expected
        return None

    def warm_up(self, step: WarmUp) -> Trial:
        run, flops = self._runnable(step.executor, step.precision, step.limit_seconds)
        for _ in range(2):
            start = time.perf_counter()
            outputs = run()
            seconds = time.perf_counter() - start
            if seconds > min(_LONG_CALL_SECONDS, step.limit_seconds / 4):
                break
        error = math.nan
        if self._expected is not None:
            error = max(map(relative_error, outputs, self._expected), default=0.0)
        return Trial(self._planner.last_device, repr(error), flops, seconds)

    def repeat(self, step: Repeat) -> Usage:
        run, _ = self._runnable(step.executor, step.precision)
        stopwatch = Stopwatch()
        for _ in range(step.count):
            run()
        return Usage(self._planner.last_device, stopwatch.stop())

    def _runnable(
        self, executor: ExecutorName, precision: Precision, limit_seconds: float | None = None
    ) -> tuple[Callable[[], Sequence[Array]], int | None]:
        """One call, and its FLOPs."""
        if executor == "onnxruntime":
            assert isinstance(self._program, ModelProgram)
            session = self._sessions.open(self._program)
            self._host.end_preparing()
            self._planner.last_device = session.device
            return partial(session.run, arrays_of(self._inputs)), self._flops
        call, plan = self._call, self._plan(executor, precision)
        executable, arguments = plan.executable, call.on(plan.executor)
        if executor == "reference" and limit_seconds is not None:  # a loop may be far too slow
            executable = _limited_reference(limit_seconds).compile(plan.block, call.types)
            arguments = call.arrays()
        outputs = self._blank(plan.outputs)
        for output in outputs:
            output.fill(0)  # fresh pages would be billed to the first call

        def run() -> Sequence[Array]:
            executable(arguments, outputs)
            return outputs

        return run, plan.cost.flops

    def _plan(self, executor: ExecutorName, precision: Precision) -> Plan:
        """Through `auto`, so that xla is refused a graph that would take too long to compile."""
        choice = "auto" if executor == "xla" else executor
        plan = self._planner.plan(self._call, choice, precision)
        self._host.end_preparing()
        if plan.fallback:
            raise UnsupportedError(plan.fallback)
        self._planner.last_device = plan.device
        return plan

    def _blank(self, types: Sequence[TensorType]) -> list[Array]:
        return [array_in(self._pool.allocate(tensor.nbytes), tensor) for tensor in types]


def _limited_reference(limit_seconds: float) -> ReferenceExecutor:
    deadline = time.monotonic() + limit_seconds

    def checkpoint() -> None:
        if time.monotonic() > deadline:
            raise DeadlineError(f"one call did not finish in {limit_seconds:.2g} s; {MORE_TIME}")

    return ReferenceExecutor(checkpoint)


def relative_error(actual: Array, expected: Array) -> float:
    """max |actual - expected| / max |expected|; infinite if they differ in what is not finite."""
    worst = scale = 0.0
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    actual, expected = actual.reshape(-1), expected.reshape(-1)
    with np.errstate(all="ignore"):
        for start in range(0, expected.size, 2**16):
            got, wanted = actual[start : start + 2**16], expected[start : start + 2**16]
            if wanted.dtype.kind in "iu":  # subtracted exactly, before anything is rounded
                gaps = (np.maximum(got, wanted) - np.minimum(got, wanted)).view(f"u{got.itemsize}")
            else:
                same = (got == wanted) | ((got != got) & (wanted != wanted))
                gaps = np.abs(got.astype(wide) - wanted.astype(wide))[~same]
            if not np.isfinite(gaps).all():
                return math.inf
            sizes = np.abs(wanted.astype(wide))
            worst = max(worst, float(gaps.max(initial=0)))
            scale = max(scale, float(sizes.max(initial=0, where=np.isfinite(sizes))))
    return worst / scale if scale else (math.inf if worst else 0.0)
