"""A run from its body to its reply: decode, plan, execute, and compare with the reference."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from msgspec import Raw
from msgspec.structs import replace

from joulewire_protocol.buffers import PrivatePool
from joulewire_protocol.codecs import Message, bundle
from joulewire_protocol.codecs.oip.requests import InferenceRequest
from joulewire_protocol.errors import LimitError
from joulewire_protocol.tensors import Array
from joulewire_service.messages.channel import Done
from joulewire_service.messages.config import Config
from joulewire_service.messages.results import NULL, RunResult, Work
from joulewire_service.messages.tasks import OIP, KeepReply, RunTask
from joulewire_service.messages.usage import Stopwatch, Usage, Window
from joulewire_service.worker import replies
from joulewire_service.worker.auto_policy import GivenUp
from joulewire_service.worker.blas import BlasThreads
from joulewire_service.worker.check_policy import Checker, require_time_to_verify
from joulewire_service.worker.executors import Execution
from joulewire_service.worker.input_binding import (
    Argument,
    Call,
    arrays_of,
    bind,
    find_program,
    gather_inputs,
)
from joulewire_service.worker.object_cache import ObjectCache, decode
from joulewire_service.worker.onnx_program import ModelProgram
from joulewire_service.worker.planner import Candidates, Plan, Planner
from joulewire_service.worker.prepared_calls import CallForm, PreparedCallCache
from joulewire_service.worker.process_interface import Host
from joulewire_service.worker.programs import GraphProgram, Program
from joulewire_service.worker.session_runs import SessionRunner
from joulewire_service.worker.sessions import Choice, Sessions

_THREADED_FLOPS = 10**5  # BLAS runs less on one thread anyway, in less time than a switch takes


class Runner:
    def __init__(
        self,
        planner: Planner,
        sessions: Sessions,
        objects: ObjectCache,
        pool: PrivatePool,
        blas: BlasThreads,
        config: Config,
        host: Host,
    ) -> None:
        self._planner, self._sessions, self._objects = planner, sessions, objects
        self._pool, self._blas, self._config, self._host = pool, blas, config, host
        self._checker = Checker(planner, config.memory_bytes)
        self._session_runner = SessionRunner(planner, pool, config, host)
        self.prepared_calls = PreparedCallCache()

    def run(
        self, task: RunTask, body: Array, seconds_left: float, crowded: bool
    ) -> tuple[Done, list[Array]]:
        deadline, form = time.monotonic() + seconds_left, self._form(task, body)
        if form and (prepared := self.prepared_calls.get(form, body)):
            (call, candidates), payload_bytes = prepared, form.header.payload_bytes
            plan, compiling = self._plan(task, call, candidates, deadline)
            self._host.end_preparing()
            result, usage, buffers = self._answer(
                task, call, candidates, plan, payload_bytes, deadline, crowded
            )
            if compiling:
                result = replace(result, one_off_seconds=result.one_off_seconds + compiling.seconds)
                usage = usage._replace(compile=_joined(compiling, usage.compile))
            return Done(result, usage), buffers

        message = self.decode(task, body)
        preparing = Stopwatch()
        found, named = find_program(task.program, message, self._objects, self._config)
        program = found.with_numbered_sources() if task.numbered_sources else found
        inputs = gather_inputs(program, named, self._objects, from_ref=task.codec == "ref")
        remember = partial(self.prepared_calls.add, form, message) if form else None
        result, usage, buffers = self.compute(
            task, program, inputs, preparing, deadline, crowded, message.payload_bytes, remember
        )
        if task.program is None:
            # The server keeps a graph that a body carried, so that its digest can name it next.
            assert isinstance(found, GraphProgram)
            arrays = [constant.array for constant in found.constants.values()]
            alone = Message(arrays, list(found.constants), {"graph": message.fields["graph"]})
            result = replace(result, inspection=found.inspection())
            buffers = [*buffers, replies.join(bundle.encode(alone), self._host)]
        return Done(result, usage), buffers

    def compute(
        self,
        task: RunTask,
        program: Program,
        inputs: Sequence[Argument],
        preparing: Stopwatch,
        deadline: float,
        crowded: bool,
        payload_bytes: int = 0,
        remember: Callable[[Call, Candidates], None] | None = None,
    ) -> tuple[RunResult, Usage, list[Array]]:
        """`preparing` began before the program was loaded. `remember` gets reusable plans."""
        session, fallback, note = self._choose(task, program, arrays_of(inputs))
        compiling = None
        if session:
            assert isinstance(program, ModelProgram)
            program.outline.require_fit(arrays_of(inputs))
            runner = self._session_runner
            to_verify = runner.call_to_verify(program, inputs, deadline) if task.verify else None
            answer = partial(runner.answer, task, session, inputs, to_verify, payload_bytes)
        else:
            call = bind(program, inputs)
            candidates, analysing = self._planner.candidates(call, task.executor, task.precision)
            if analysing:
                self.prepared_calls.clear()
            if remember and program.follows_types and not note:
                remember(call, candidates)
            plan, compiling = self._plan(task, call, candidates, deadline)
            compiling = _joined(analysing, compiling)
            answer = partial(
                self._answer, task, call, candidates, plan, payload_bytes, deadline, crowded
            )
        self._host.end_preparing()
        prepared = preparing.stop()

        result, usage, buffers = answer()
        result = replace(
            result,
            fallback=result.fallback or fallback,
            one_off_seconds=result.one_off_seconds + prepared.seconds,
            follows_types=not session and program.follows_types,
            notes=(note,) if note else (),
        )
        # Loading a model, and importing it for a new shape, count as compiling.
        compiling = prepared if program.prepared_at >= prepared.start else compiling
        return result, usage._replace(compile=_joined(compiling, usage.compile)), buffers

    def takes_any_shape(self, task: RunTask, program: Program, inputs: Sequence[Array]) -> bool:
        """Whether such a call would run without compiling."""
        return task.executor == "reference" or bool(self._choose(task, program, inputs).session)

    def _choose(self, task: RunTask, program: Program, inputs: Sequence[Array]) -> Choice:
        return self._sessions.choose(
            program, inputs, task.executor, task.precision, offered=task.offers_onnxruntime
        )

    def _form(self, task: RunTask, body: Array) -> CallForm | None:
        if task.codec != "bundle" or task.program is None:
            return None
        if bundle.region_start(body) > bundle.CACHED_HEADER_BYTES:
            return None
        header = bundle.read_header(body, self._config.codec_limits)
        options = task.executor, task.precision, task.numbered_sources, task.offers_onnxruntime
        return CallForm(task.program, header, *options)

    def decode(self, task: RunTask, body: Array) -> Message:
        if task.codec != OIP:
            return decode(task.codec, body, self._config, self._host)
        limits = self._config.codec_limits
        request = InferenceRequest.parse(body.data, task.json_bytes, limits)
        return request.tensors(body, task.json_bytes, limits)

    def _plan(
        self, task: RunTask, call: Call, candidates: Candidates, deadline: float
    ) -> tuple[Plan, Window | None]:
        # The reference is never verified against itself.
        if candidates.policy and not (task.verify or task.compiles_at_once):
            return self._planner.choose(call, candidates, deadline - time.monotonic())
        if candidates.preferred:
            return candidates.preferred, None
        return self._objects.with_room(lambda: self._planner.preferred(call, candidates))

    def _answer(
        self,
        task: RunTask,
        call: Call,
        candidates: Candidates,
        plan: Plan,
        payload_bytes: int,
        deadline: float,
        crowded: bool,
    ) -> tuple[RunResult, Usage, list[Array]]:
        if task.verify:
            require_time_to_verify(plan, deadline)
        if plan.cost.flops > _THREADED_FLOPS or not plan.cost.exact:
            self._blas.share(crowded)
        reply = replies.reply_for(task.reply, plan.outputs, self._host, self._pool, self._config)

        compiling, since_start = None, Stopwatch()
        if (execution := self._attempt(candidates, plan, call, reply.outputs)) is None:
            plan, _ = self._planner.preferred(call, candidates)
            self._host.end_preparing()
            # The run that was given up is a cost of compiling.
            compiling, since_start = since_start.stop(), Stopwatch()
            execution = self._attempt(candidates, plan, call, reply.outputs)
            assert execution is not None
        running = since_start.stop()
        packed = reply.pack()  # before a check, which takes its share of the time that is left

        verification, one_off_seconds = NULL, 0.0
        verifying: Window | None = None
        if task.verify:
            stopwatch, options = Stopwatch(), task.verify.options(task.precision)
            found = self._checker.verify(task.request_id, call, plan, options, reply.outputs)
            verification, verifying = Raw(found.model_dump_json()), stopwatch.stop()
            if not found.passed:
                self.prepared_calls.clear()
        elif plan.check.budget_seconds:
            stopwatch, outputs = Stopwatch(), reply.outputs
            verdict = self._checker.first_use(
                task.request_id, call, plan, task.precision, outputs, running.seconds, deadline
            )
            verifying = verdict and stopwatch.stop()
            if verdict and verdict.is_mismatch:
                self.prepared_calls.clear()
                if task.executor == "auto":
                    plan = self._planner.plan(call, "auto", task.precision)
                    self._host.end_preparing()
                    verifying, stopwatch = since_start.stop(), Stopwatch()  # XLA's run, too
                    execution = self._execute(plan, call, outputs)
                    running, packed = stopwatch.stop(), reply.pack()
            one_off_seconds = verifying.seconds if verifying else 0.0

        keep = isinstance(task.reply, KeepReply)
        result = RunResult(
            plan.executor_name,
            Work(plan.cost.flops, plan.cost.memory_bytes, payload_bytes + packed.payload_bytes),
            slots=packed.slots,
            kept=self._objects.keep(plan.outputs, plan.executor, execution.held) if keep else (),
            fallback=plan.fallback,
            transfer_seconds=execution.transfer_seconds,
            one_off_seconds=one_off_seconds + (compiling.seconds if compiling else 0.0),
            exact_work=plan.cost.exact,
            provisional=candidates.preferred is None,
            verification=verification,
            checked=plan.check.checked,
            check_results=self._checker.take_results(),
        )
        return result, Usage(plan.device, running, compiling, verifying), packed.buffers

    def _attempt(
        self, candidates: Candidates, plan: Plan, call: Call, outputs: Sequence[Array]
    ) -> Execution | None:
        """A run that the policy hears of. None if it was the reference's, and was given up."""
        if (policy := candidates.policy) is None:
            return self._execute(plan, call, outputs)
        on_reference = plan is candidates.reference
        policy.start()
        try:
            execution = self._execute(plan, call, outputs)
        except (GivenUp, LimitError) as error:
            if not on_reference:
                raise
            policy.give_up(for_good=isinstance(error, LimitError))  # it ran out of memory
            return None
        policy.finish(on_reference=on_reference)
        return execution

    def _execute(self, plan: Plan, call: Call, outputs: Sequence[Array]) -> Execution:
        def attempt() -> Execution:
            start = time.perf_counter()
            # The first use of a constant or a resident tensor copies it to the device.
            arguments = call.on(plan.executor)
            holding_seconds = time.perf_counter() - start if plan.device.kind != "cpu" else 0.0
            transfer_seconds, held = plan.executable(arguments, outputs)
            return Execution(transfer_seconds + holding_seconds, held)

        self._planner.last_device = plan.device
        return self._objects.with_room(attempt)


def _joined(earlier: Window | None, later: Window | None) -> Window | None:
    return later.joined(earlier) if later else earlier
