"""One call of a program or a function: what is sent, and what the reply changes for the caller."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from joulewire._http.exchange import Deadline
from joulewire._program_cache import ProgramInfo, Runnable
from joulewire._resident import ResidentTensor
from joulewire._results import plain_signature
from joulewire_protocol.errors import InputError, RequestError
from joulewire_protocol.reports import Report
from joulewire_protocol.tensors import Array, as_tensor
from joulewire_tracer import Placeholder, Program, Signature
from joulewire_tracer.core.segments import Segment
from joulewire_tracer.numpy.capture.tracing import TracedCall, trace_call
from joulewire_tracer.program.frozen import TracedProgram
from joulewire_tracer.program.signature import Binding, is_input
from joulewire_tracer.program.structure import mapped


class Invocation:
    """A `Program` or a registered name, with its arguments. `bind` comes before the rest."""

    client_seconds = 0.0
    notes: tuple[str, ...] = ()
    # For a call whose graph breaks:
    is_segment = False
    earlier_reports: Sequence[Report] = ()
    deadline: Deadline | None = None
    unused_ids: Sequence[str] = ()  # of tensors that the server may delete

    def __init__(self, program: Program | str, arguments: tuple[Any, ...]) -> None:
        self.program, self._arguments = program, arguments
        self._binding: Binding | None = None

    def bind(self, info: ProgramInfo) -> Sequence[Any]:
        """The program's inputs, in order: each an array of one of our dtypes, or resident."""
        if info.signature and not info.takes_dict:
            self._binding = info.signature.bind(self._arguments)
            return self._binding.inputs()
        self._binding = Binding(info.signature, []) if info.signature else None
        given = _model_inputs(info, self._arguments) if info.takes_dict else self._arguments
        return [
            each if isinstance(each, Placeholder) else as_tensor(each, f"input {index}")
            for index, each in enumerate(given)
        ]

    def signature(self, output_count: int) -> Signature:
        return self._binding.signature if self._binding else plain_signature(output_count)

    def written_handles(self) -> dict[int, ResidentTensor]:
        """The resident arguments that the program writes, by the output that each moves to."""
        if not (self._binding and self._binding.signature.written):
            return {}
        signature, found = self._binding
        pairs = enumerate((found[i][0] for i in signature.written), signature.result_count)
        return {output: each for output, each in pairs if isinstance(each, ResidentTensor)}

    def side_outputs(self) -> Collection[int]:
        """The outputs that are not in the result, but go into the caller's arrays and objects."""
        if self._binding is None:
            return ()
        return range(self._binding.signature.result_count, self._binding.signature.output_count)

    def changes_caller(self, info: ProgramInfo) -> bool:
        return bool(info.signature and info.signature.written)

    def snapshot(self) -> None:
        """From here on, the caller may change the arrays that it gave."""
        self._arguments = mapped(_copied, self._arguments)

    def require_plain_result(self) -> None:
        pass

    def finish(self, outputs: Sequence[Any]) -> Any:
        return (self._binding or Binding(plain_signature(len(outputs)), [])).rebuild(outputs)

    def abandon(self) -> None:
        pass


class TracedInvocation(Invocation):
    """A function's graph, with this call's inputs. A more general one may run in its place."""

    repeats = False  # whether it is a segment that follows another

    def __init__(self, program: TracedProgram, inputs: Sequence[Any]) -> None:
        self.program = self.traced_program = program
        self._inputs, self._binding = inputs, None
        self.lifted_inputs: Sequence[Array] = ()

    def bind(self, info: ProgramInfo) -> Sequence[Any]:
        return [*self._inputs, *self.lifted_inputs]


class SegmentInvocation(TracedInvocation):
    """Any segment but a call's last. Its first `returned` outputs come back."""

    is_segment = True

    def __init__(self, segment: Segment, returned: int) -> None:
        super().__init__(TracedProgram(segment.graph, segment.constants, None), segment.inputs)
        self._returned = returned

    def side_outputs(self) -> Collection[int]:
        return range(self._returned)

    def finish(self, outputs: Sequence[Any]) -> Any:
        return outputs


class FunctionInvocation(TracedInvocation):
    def __init__(self, call: TracedCall) -> None:
        try:
            inputs = call.binding.inputs()
        except BaseException:
            call.abandon()
            raise
        super().__init__(call.program, inputs if call.inputs is None else call.inputs)
        self.traced, self._binding, self.is_segment = call, call.binding, call.inputs is not None
        self.client_seconds, self.notes = call.client_seconds, call.notes
        self.on_end: Callable[[], None] = lambda: None

    def side_outputs(self) -> Collection[int]:
        return {*super().side_outputs(), *self.traced.state_outputs}

    def changes_caller(self, info: ProgramInfo) -> bool:
        return self.traced.stores or bool(self.traced.binding.signature.written)

    def snapshot(self) -> None:
        self._inputs = list(map(_copied, self._inputs))

    def require_plain_result(self) -> None:
        if self.traced.returns_objects:
            raise InputError("out= takes arrays, but the function returns an object; leave it out")

    def finish(self, outputs: Sequence[Any]) -> Any:
        self.on_end()
        return self.traced.finish(outputs)

    def abandon(self) -> None:
        self.traced.abandon()
        self.on_end()


def invocation_of(program: Runnable, arguments: tuple[Any, ...]) -> Invocation:
    """A function's graph must not break."""
    if isinstance(program, (Program, str)):
        return Invocation(program, arguments)
    if not callable(program):
        raise RequestError(
            f"the program is a {type(program).__name__}; give a function, a Program "
            "(from jw.trace, jw.from_torch or jw.load) or a registered name, and then its inputs"
        )
    return FunctionInvocation(trace_call(program, arguments))


def _copied(value: Any) -> Any:
    if isinstance(value, Mapping):  # a model's inputs, such as a tokenizer's
        return {key: mapped(_copied, item) for key, item in value.items()}
    if is_input(value) and not isinstance(value, Placeholder):
        return value.copy() if hasattr(value, "reindex") else as_tensor(value).copy("K")
    return value


def _model_inputs(info: ProgramInfo, arguments: tuple[Any, ...]) -> list[Any]:
    names = [each.name for each in info.inputs]
    given = arguments[0] if len(arguments) == 1 else None if arguments else {}
    if not isinstance(given, Mapping) or set(given) != set(names):
        got = f"the keys {list(given)}" if isinstance(given, Mapping) else "no single dict"
        raise InputError(
            f"the model takes one dict with the keys {names}, but got {got}. "
            f"Its signature is {info.model}"
        )
    return [given[name] for name in names]
