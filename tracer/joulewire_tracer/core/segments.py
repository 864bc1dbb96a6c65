"""Breaks the graph: runs what has been recorded, so that the trace can go on from its values."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from joulewire_protocol.graph import Graph, Input
from joulewire_protocol.tensors import DTYPE_NAMES, Array
from joulewire_tracer.core.constants import distinct
from joulewire_tracer.core.recording import Trace
from joulewire_tracer.core.values import Body, Step, Value

_MAX_TRAVELLING_BYTES = 2**14  # sending this much there and back is cheaper than keeping it


class Segment(NamedTuple):
    graph: Graph
    constants: Sequence[Array]
    inputs: Sequence[Any]  # each an array, or what stands for a tensor on the server


class Server(Protocol):
    keeps_results: bool  # whether the call's results must all be outputs of its last segment
    interprets: bool  # whether the reference will run the graph, which is slow at tiny steps
    undoes_all: bool  # whether a trace that fails is taken back as by `TracedCall.undo`

    def run(self, segment: Segment, returned: int) -> Sequence[Any]:
        """Gives the first `returned` outputs as arrays. The others stay while they are held."""


class SegmentFailed(BaseException):
    """Carries an error past the user's handlers, since earlier lines may be at fault."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Segments:
    def __init__(self, trace: Trace, server: Server) -> None:
        self._trace, self.server = trace, server
        self._storages: list[weakref.ref[Any]] = []
        self.has_broken = False
        self.failure: BaseException | None = None

    def watch(self, storage: Any) -> None:
        """Whatever `storage.value` is at a break is computed then, and not again later."""
        self._storages.append(weakref.ref(storage))

    def pending_checks(self) -> list[Step]:
        return [step for step in self._trace.root.steps if step.checks]

    @contextlib.contextmanager
    def running_checks(self) -> Iterator[None]:
        """Around running the pending checks. From then on, steps are found from their values."""
        try:
            if self.failure is not None:
                raise self.failure
            yield
        except BaseException as error:
            self.failure = error
            raise SegmentFailed(error) from None
        self.has_broken = True
        self._trace.root.steps.clear()
        self._trace.constant_checks.clear()

    def run(
        self, wanted: Sequence[Value], steps: Callable[[list[Value]], list[Step]]
    ) -> list[Array]:
        live = self._live_values()
        unsettled = sorted((each for each in live if _is_worth_keeping(each)), key=_order)
        returned = list(dict.fromkeys([*wanted, *filter(_is_small, unsettled)]))
        outputs = list(dict.fromkeys([*returned, *unsettled]))
        body = Body(steps(outputs), [], outputs)
        sent_arguments = [each for each in body.free if type(each.held) is np.ndarray]
        outputs += [e for e in sent_arguments if e in live and not (_is_small(e) or e in outputs)]
        with self.running_checks():
            results = self.server.run(segment_of(body), len(returned))
        for value, result in zip(outputs, results, strict=True):
            if isinstance(result, np.ndarray):
                value.computed = result.copy() if _is_small(value) else result
            else:
                value.held = result
            value.step = None
        return [np.asarray(value.computed) for value in wanted]

    def _live_values(self) -> set[Value]:
        storages = [storage for each in self._storages if (storage := each()) is not None]
        self._storages = [weakref.ref(each) for each in storages if not _is_final(each)]
        root = self._trace.root
        return {s.value for s in storages if s.value is not None and s.value.scope is root}


def _is_final(storage: Any) -> bool:
    """A long history of numbers must not be gone through at every break."""
    return not storage.shape and storage.value is not None and storage.value.computed is not None


def _is_small(value: Value) -> bool:
    return value.type.nbytes <= _MAX_TRAVELLING_BYTES


def _is_worth_keeping(value: Value) -> bool:
    return value.step is not None and value.contents is None and bool(value.step.operands)


def _order(value: Value) -> tuple[int, int]:
    assert value.step is not None
    return value.step.serial, value.position


def segment_of(body: Body) -> Segment:
    """Small captured arrays are inputs too, since in a loop they are often new at each trip."""
    captured = [each for each in body.free if each.array is not None and not _is_small(each)]
    places, declared, constants = distinct(captured)
    given = [each for each in body.free if each not in places]
    inputs = {value: place for place, value in enumerate(given)}
    nodes, outputs = body.numbered(inputs | {v: len(given) + place for v, place in places.items()})
    graph = Graph(
        version=1,
        inputs=tuple([Input(dtype=DTYPE_NAMES[each.dtype], shape=each.shape) for each in given]),
        constants=tuple(declared),
        nodes=nodes,
        outputs=outputs,
    )
    return Segment(graph, constants, [_sent(each) for each in given])


def _sent(value: Value) -> Any:
    return (
        value.array
        if value.array is not None
        else (value.computed if value.held is None else value.held)
    )
