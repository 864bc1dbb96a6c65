"""Runs a function once on traced arrays, and keeps what it did as a program."""

import inspect
import os
import sys
import time
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import joulewire_tracer.numpy  # noqa: F401
from joulewire_protocol.errors import JoulewireError, TraceError
from joulewire_protocol.graph import Graph
from joulewire_protocol.tensors import DTYPE_NAMES
from joulewire_protocol.warnings import warn
from joulewire_tracer.core.constants import distinct
from joulewire_tracer.core.evaluation import ancestry
from joulewire_tracer.core.failures import also
from joulewire_tracer.core.recording import ACTIVE, Trace, current, refuse
from joulewire_tracer.core.segments import SegmentFailed, Segments, Server, segment_of
from joulewire_tracer.core.sources import user_file
from joulewire_tracer.core.values import Body, Value
from joulewire_tracer.numpy.array import Traced, known_scalar, require_live
from joulewire_tracer.numpy.capture.arguments import Arguments
from joulewire_tracer.numpy.capture.calls import callee
from joulewire_tracer.numpy.capture.session import Session
from joulewire_tracer.numpy.capture.state import State
from joulewire_tracer.numpy.dynamic_shapes import DynamicShapeArray
from joulewire_tracer.numpy.foreign.labelled import Labelled
from joulewire_tracer.numpy.foreign.labels import has_own_arithmetic
from joulewire_tracer.numpy.lifting import lift
from joulewire_tracer.numpy.rows import Rows
from joulewire_tracer.numpy.text import require_real_text
from joulewire_tracer.program.frozen import TracedProgram
from joulewire_tracer.program.signature import Binding, Signature, is_input
from joulewire_tracer.program.structure import (
    Fixed,
    Leaf,
    Tree,
    WatchedDict,
    branch,
    children,
    container_kind,
)

MUCH_CLIENT_SECONDS = 0.05
_MAX_LISTED = 8
_SECONDS_PER_OPERATION = 1e-7  # of Python's own
_HOOKS = os.path.dirname(__file__)
_NUMPYS_ERRORS = (
    np.linalg.LinAlgError, np.exceptions.AxisError, IndexError,
    ValueError, TypeError, OverflowError,
)  # fmt: skip
_EXACT_CONSTANTS = (type(None), bool, int, float, complex, str)


class TracedCall:
    """One call of a function, which is complete once `finish` has the graph's outputs.

    Until then the caller's objects are as they were. If it fails, call `abandon`.
    """

    program: TracedProgram
    binding: Binding

    def __init__(self, state: State | None) -> None:
        self._state = state  # None if an earlier trace is reused
        self.objects: dict[int, Any] = {}  # what the result's nodes stand for, by their ids
        self.aliases: dict[int, tuple[int, Any]] = {}  # likewise for stored arrays, with outputs
        self.state_outputs: list[int] = []
        self.stores = False  # whether it leaves anything behind that must wait for the reply
        self.client_seconds = 0.0
        self.step_count = 0
        self.inputs: Sequence[Any] | None = None  # of the last segment, if the graph broke
        self.notes: tuple[str, ...] = ()
        self.is_repeatable = False  # whether its program and notes are all that came of the trace

    @property
    def returns_objects(self) -> bool:
        return any(container_kind(each) is None for each in self.objects.values())

    def finish(self, outputs: Sequence[Any]) -> Any:
        if self._state is None or not (self.stores or self.objects or self.aliases):
            return self.binding.rebuild(outputs)
        if self.stores:
            self._state.commit(outputs)
        objects = {node: self._state.real(thing) for node, thing in self.objects.items()}
        for node, (output, thing) in self.aliases.items():
            if type(outputs[output]) is np.ndarray:  # and not kept on the server
                objects[node] = self._state.real(thing)
        return self.binding.rebuild(outputs, objects)

    def abandon(self) -> None:
        if self._state and self.stores:
            self._state.roll_back()

    def undo(self) -> None:
        """`abandon`, which also takes back the stores that did not have to wait for a reply."""
        if self._state is None:
            return
        if not self.stores:
            self._state.withdraw()
        self._state.roll_back()


def _parameter_names(function: Any, count: int) -> Iterator[str]:
    names: tuple[str, ...] = ()
    if type(function) is types.FunctionType and not hasattr(function, "__wrapped__"):
        names = function.__code__.co_varnames[: function.__code__.co_argcount]
    else:
        try:
            parameters = inspect.signature(function).parameters.values()
            names = tuple(each.name for each in parameters if each.kind < each.VAR_POSITIONAL)
        except (TypeError, ValueError):
            pass
    return (names[i] if i < len(names) else f"argument{i}" for i in range(count))


def _definition(function: Any) -> str | None:
    """The function's first line, to blame for what shows only once it has returned."""
    function = getattr(function, "func", function)
    code = getattr(function, "__code__", None)
    name = code and user_file(code.co_filename, function.__globals__)
    return f"{name}:{code.co_firstlineno}" if code and name else None


def _is_constant(key: Any) -> bool:
    return all(map(_is_constant, key)) if type(key) is tuple else Fixed.of(key) is not None


class _Outputs:
    """Describes what the function returns, and numbers the graph's outputs."""

    def __init__(self, call: TracedCall, state: State | None, written: dict[int, Leaf]) -> None:
        self._call, self._state, self._leaves = call, state, written
        self.values: list[Value] = []
        self._described: list[Any] = []  # so that no id is used twice

    def result(self, returned: Any) -> Tree:
        tree = self.describe(returned)
        self._described.clear()
        return tree

    def describe(self, thing: Any) -> Tree:
        kind, state = type(thing), self._state
        if kind is Labelled:
            return self._array(thing.elements())
        if self._is_long_history(thing):
            return self._object(thing)
        if kind is Traced and self._may_skip and (known := known_scalar(thing)) is not None:
            return self.describe(known)
        if kind is Traced or issubclass(kind, DynamicShapeArray):
            return self._array(thing)
        if is_input(thing):
            is_tensor = getattr(thing, "dtype", np.dtype(float)) in DTYPE_NAMES
            is_bare = is_tensor and not has_own_arithmetic(thing) and not hasattr(thing, "mask")
            return self._array(thing) if is_bare or not state else self._object(thing)
        require_real_text(thing)
        if container_kind(thing) is None:
            fixed = Fixed.of(thing)
            if fixed and (not state or kind in _EXACT_CONSTANTS or isinstance(thing, np.generic)):
                return fixed
            return self._object(thing)
        if state and state.is_stored(thing) and not isinstance(thing, tuple):
            return self._object(thing)
        if state and isinstance(thing, dict) and not all(map(_is_constant, thing)):
            return self._object(thing)
        if type(thing) is WatchedDict:
            thing.ordered = True
        tree = branch(thing, [self.describe(item) for item in children(thing).values()])
        if state and kind not in (tuple, list, dict):
            self._call.objects[id(tree)] = thing
        return tree

    @property
    def _may_skip(self) -> bool:
        """Whether a part of the result need not be an output of its own."""
        segments = current().segments
        return segments is not None and not segments.server.keeps_results

    def _is_long_history(self, thing: Any) -> bool:
        if type(thing) is not list or len(thing) <= _MAX_LISTED or not self._may_skip:
            return False
        last = thing[-1][0] if type(thing[-1]) is tuple and thing[-1] else thing[-1]
        return type(last.storage) is Rows if type(last) is Traced else np.isscalar(last)

    def _array(self, thing: Any) -> Leaf:
        if id(thing) not in self._leaves:
            self.values.append(require_live(lift(thing)))
            form = thing.form if type(thing) is Traced else "array"
            index = len(self.values) - 1
            self._leaves[id(thing)] = Leaf(kind=form, index=index)
            self._described.append(thing)
            if self._state and self._state.shares_memory_with(thing):
                self._state.include(thing)
                self._call.aliases[id(self._leaves[id(thing)])] = index, thing
        return self._leaves[id(thing)]

    def _object(self, thing: Any) -> Fixed:
        if self._state is None:
            raise refuse(
                f"the function returns a {type(thing).__name__}, which a Program cannot",
                "return arrays, scalars, strings or None, or tuples, lists, dicts and dataclasses "
                "of them",
            )
        self._state.include(thing)
        node = Fixed(type="NoneType", text="None")
        self._call.objects[id(node)] = thing
        return node

    def for_state(self, value: Value) -> int:
        self.values.append(value)
        self._call.state_outputs.append(len(self.values) - 1)
        return len(self.values) - 1


def _graph(session: Session, arguments: Arguments, outputs: list[Value]) -> tuple[Graph, list[Any]]:
    body = Body(session.root.steps, arguments.values, outputs)
    places, captured, constants = distinct(body.free)
    nodes, numbers = body.numbered(places)
    inputs = tuple(arguments.inputs)
    graph = Graph(version=1, inputs=inputs, constants=tuple(captured), nodes=nodes, outputs=numbers)
    return graph, constants


def _explained(error: Exception, trace: Trace) -> Exception:
    """The error to raise for one that ended the call. The user's own are left as they are."""
    if trace.refusal is not None and (
        error is trace.refusal or not isinstance(error, JoulewireError)
    ):
        # NumPy reports some refusals in its own words.
        causes = [each for each in trace.notes if "not captured" in each][-2:]
        trace.refusal.args = ("\n".join([str(trace.refusal), *causes]),)
        return trace.refusal
    if isinstance(error, JoulewireError):
        return error
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_code.co_filename.startswith(_HOOKS)
    ]
    files = [user_file(frame.f_code.co_filename, frame.f_globals) for frame, _ in frames]
    builtin = next((kind for kind in _NUMPYS_ERRORS if isinstance(error, kind)), None)
    if builtin is None or (files and files[-1] is not None):
        return error
    lines = [f"{name}:{line}: " for name, (_, line) in zip(files, frames, strict=True) if name]
    place = lines[-1] if lines else ""
    return also(TraceError, builtin)(
        f"{place}{error} (check the call with plain NumPy on the same arguments)"
    )


def _record(
    session: Session, fn: Callable[..., Any], examples: tuple[Any, ...], *, frozen: bool
) -> TracedCall:
    arguments = Arguments(session, frozen=frozen)
    names = _parameter_names(fn, len(examples))
    pairs = [arguments.replace(each, next(names), (i,)) for i, each in enumerate(examples)]
    state = State(session, arguments)
    call = TracedCall(state)
    try:
        try:
            returned = callee(session, fn)(*[given for given, _ in pairs])
        finally:
            state.find([fn, *examples])
        if session.segments is not None and session.segments.failure is not None:
            raise SegmentFailed(session.segments.failure)
        if session.refusal is not None:
            raise session.refusal
        session.label = _definition(fn)
        written = arguments.written()
        leaves = {id(arguments.arrays[i].given): Leaf(kind="argument", index=i) for i in written}
        outputs = _Outputs(call, None if frozen else state, leaves)
        result = outputs.result(returned)
        del returned  # or a plain array that only it holds would count as the caller's
        loses_state = frozen and state.depends_on_inputs()
        if not frozen:
            state.plan(outputs.for_state)
        elif not loses_state:
            state.compute_here()
        values = [*outputs.values, *written.values()]
        if session.segments is not None and session.segments.has_broken:
            steps = ancestry(values, session.segments.pending_checks())
            graph, constants, call.inputs = segment_of(Body(steps, [], values))
        else:
            graph, constants = _graph(session, arguments, values)
        signature = Signature(
            arguments=tuple([described() for _, described in pairs]),
            result=result,
            result_count=len(outputs.values),
            written=tuple(written),
        )
    except BaseException:
        if not state.is_empty or (session.segments and session.segments.server.undoes_all):
            state.withdraw()
            state.roll_back()
        raise
    call.program = TracedProgram(graph, constants, signature if call.inputs is None else None)
    call.notes, call.step_count = tuple(session.notes), session.step_count
    call.program.named_objects = arguments.named
    call.binding = Binding(signature, arguments.sent)
    call.is_repeatable = state.changes_nothing and not (
        call.inputs is not None
        or call.objects
        or call.aliases
        or session.fresh_draw
        or session.makes_text
    )
    if not state.is_empty:
        state.withdraw()
        call.stores = not frozen
        if loses_state:
            state.roll_back()
        elif frozen:
            state.commit(())
    if frozen:
        _warn_of_freezing(session, loses_state=loses_state, inputs=bool(arguments.arrays))
    return call


def _warn_of_freezing(session: Session, *, loses_state: bool, inputs: bool) -> None:
    place = f"{session.label}: " if session.label else ""
    if loses_state:
        warn(
            "state_not_kept",
            f"{place}the function stores arrays in attributes, containers or globals, which a "
            "Program cannot do, so they are left as they were; return the arrays, or pass the "
            "function itself to client.run",
        )
    if session.fresh_draw:
        warn(
            "frozen_draws",
            f"{session.fresh_draw}: the random numbers drawn here are frozen into the Program, so "
            "every run gets the same ones; pass a seed as an array, and draw from jw.default_rng",
        )
    if not inputs and session.client_seconds >= MUCH_CLIENT_SECONDS:
        warn(
            "client_work",
            f"{place}tracing computed for {session.client_seconds:.2g} s in the client, which the "
            "Program's reports will not include; pass its arrays as arguments",
        )


def trace_call(
    fn: Callable[..., Any],
    examples: tuple[Any, ...],
    *,
    frozen: bool = False,
    server: Server | None = None,
) -> TracedCall:
    if not callable(fn):
        raise TraceError(f"a {type(fn).__name__} cannot be traced; pass a function")
    session, started = Session(sys._getframe()), time.thread_time()
    session.segments = Segments(session, server) if server else None
    token = ACTIVE.set(session)
    try:
        call = _record(session, fn, examples, frozen=frozen)
    except SegmentFailed as failed:
        raise failed.error from failed.error.__cause__
    except Exception as error:
        explained = _explained(error, session)
        if explained is error:
            raise
        raise explained from error
    finally:
        session.close()
        ACTIVE.reset(token)
    computing = session.client_seconds + session.operation_count * _SECONDS_PER_OPERATION
    call.client_seconds = min(computing, time.thread_time() - started)  # waiting is not computing
    return call


def trace(fn: Callable[..., Any], *examples: Any) -> TracedProgram:
    """Turn a NumPy function into a `Program` for arguments like `examples`.

    Arrays are its inputs, with their dtypes and shapes fixed. Everything else that the function
    sees, such as a scalar argument or a captured array, is frozen as it is now.
    """
    return trace_call(fn, examples, frozen=True).program
