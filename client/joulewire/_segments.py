"""Traces a function whose graph may break, and sends each segment as the trace comes to it."""

import contextvars
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from joulewire._http.exchange import Deadline
from joulewire._http.messages import Steps
from joulewire._http.transport import run_steps
from joulewire._invocations import FunctionInvocation, SegmentInvocation
from joulewire._releasing import Releaser
from joulewire._resident import ResidentTensor
from joulewire._results import Result
from joulewire_protocol.options import RunOptions
from joulewire_protocol.reports import Report
from joulewire_tracer.core.segments import Segment
from joulewire_tracer.numpy.capture.reuse.cache import Lookup

_Value = TypeVar("_Value")
_MAX_IDS_IN_A_HEADER = 100
Run = Callable[[SegmentInvocation, RunOptions, None, list[ResidentTensor]], Steps[Result]]


class SegmentedCall:
    """Holds what the segments of one call have left on the server, until `release`."""

    undoes_all = False

    def __init__(
        self, run: Run, releaser: Releaser, options: RunOptions, *, keeps_results: bool
    ) -> None:
        self._run, self._releaser, self._options = run, releaser, options
        self.keeps_results = keeps_results
        self.interprets = options.verify or options.executor == "reference"
        self.reports: list[Report] = []
        self.deadline: Deadline | None = None  # from the first request on
        self._tensors: dict[str, weakref.ref[ResidentTensor]] = {}

    def traced(
        self, function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> Steps[FunctionInvocation]:
        try:
            lookup = Lookup(function, arguments, self)
            call = lookup.reused or (yield from _as_steps(lookup.trace))
            invocation = FunctionInvocation(call)
        except BaseException:
            self.release()
            raise
        invocation.earlier_reports, invocation.deadline = self.reports, self.deadline
        invocation.on_end = self.release
        return invocation

    def run(self, segment: Segment, returned: int) -> Sequence[Any]:
        invocation = SegmentInvocation(segment, returned)
        invocation.deadline = self.deadline = self.deadline or Deadline(self._options.timeout)
        invocation.repeats = bool(self.reports)
        unused = [name for name, tensor in self._tensors.items() if tensor() is None]
        invocation.unused_ids = unused[:_MAX_IDS_IN_A_HEADER]
        options = self._options.model_copy(update={"keep": returned < len(segment.graph.outputs)})
        kept: list[ResidentTensor] = []
        try:
            result = _wait_for(self._run(invocation, options, None, kept))
        finally:
            self._tensors |= {each.id: weakref.ref(each) for each in kept}
        for name in invocation.unused_ids:
            del self._tensors[name]
        self.reports.append(result.report)
        outputs: Sequence[Any] = result.value
        return outputs

    def release(self) -> None:
        ids, self._tensors = list(self._tensors), {}
        self._releaser.release(ids)


def _as_steps(function: Callable[[], _Value]) -> Steps[_Value]:
    """Runs it on a stack of its own, so that it can wait for replies without blocking."""
    from greenlet import getcurrent, greenlet

    running = greenlet(function)
    contextvars.copy_context()  # a thread has no context to share until it is asked for one
    running.gr_context = getcurrent().gr_context
    step = running.switch()
    while not running.dead:
        try:
            reply = yield step
        except GeneratorExit:
            running.throw()  # so that it undoes its stores
            raise
        step = running.switch(reply)
    outcome: _Value = step
    return outcome


def _wait_for(steps: Steps[_Value]) -> _Value:
    """Within `_as_steps`: passes each step out to whoever drives the call."""
    from greenlet import getcurrent

    driver: Any = getcurrent().parent
    return run_steps(steps, driver.switch)
