"""Spares a function a compilation for each new value of a number that changes between calls.

Graphs that differ only in their constants are one sweep. The constants that have been seen to
differ become inputs, and those that have always been equal to each other share one. So do
the starts of slices, such as the `k` of `history[k] = error`.
"""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from pydantic_core import to_json

from joulewire_protocol.graph import Constant, Graph, Slice, UpdateSlice
from joulewire_protocol.graph.rewrites.lifting import constant_nodes, lift_constants
from joulewire_protocol.graph.rewrites.moving import slice_starts, with_dynamic_slices
from joulewire_protocol.tensors import Array
from joulewire_tracer.program.frozen import TracedProgram

_MAX_SWEEPS = 64


class _Sweep(NamedTuple):
    first_values: Sequence[str]
    elements: Sequence[int | None]  # as `lift_constants` takes them
    program: TracedProgram | None = None


class _Slices(NamedTuple):
    first: Graph
    moving: frozenset[int] = frozenset()


class Sweeps:
    def __init__(self) -> None:
        self._known: dict[bytes, _Sweep] = {}
        self._slices: dict[bytes, _Slices] = {}
        # For the traces that are reused, which come again as the same object.
        self._answers: WeakKeyDictionary[TracedProgram, tuple[TracedProgram, list[Array]]]
        self._answers = WeakKeyDictionary()

    def generalised(
        self, program: TracedProgram, *, repeats: bool = False
    ) -> tuple[TracedProgram, list[Array]]:
        """The program to run in place of this one, and the inputs that it takes in addition.

        If it probably `repeats`, as a segment in a loop does, its writes are expected to move.
        """
        answer = self._answers.get(program) or self._generalised(program, repeats=repeats)
        if answer[0] is not program:
            self._answers[program] = answer
        return answer

    def _generalised(
        self, program: TracedProgram, *, repeats: bool
    ) -> tuple[TracedProgram, list[Array]]:
        graph, key = program.graph, _skeleton(program.graph)
        if starts := slice_starts(graph):
            slices = self._slices.pop(key, None) or _Slices(_displaced(graph) if repeats else graph)
            moved = {i for i, first in slice_starts(slices.first).items() if starts[i] != first}
            _remember(self._slices, key, slices._replace(moving=(moving := slices.moving | moved)))
            if moving:
                key += repr(sorted(moving)).encode()
                if moving != slices.moving:
                    self._lifted(
                        TracedProgram(with_dynamic_slices(slices.first, moving), (), None), key
                    )
                program = TracedProgram(with_dynamic_slices(graph, moving), program.constants, None)
        return self._lifted(program, key)

    def _lifted(self, program: TracedProgram, key: bytes) -> tuple[TracedProgram, list[Array]]:
        graph, nodes = program.graph, constant_nodes(program.graph)
        if not nodes:
            return program, []
        values = [repr(node.value) for node in nodes]  # -0.0 is not 0.0
        sweep = self._known.pop(key, None) or _Sweep(values, [None] * len(nodes))
        elements = _elements(sweep, nodes, values)
        if elements != sweep.elements:
            lifted = TracedProgram(lift_constants(graph, elements), (), None)
            sweep = _Sweep(sweep.first_values, elements, lifted)
        _remember(self._known, key, sweep)
        if sweep.program is None:
            return program, []
        general = sweep.program
        if graph.constants:  # those are this call's, and the sweep must not keep them alive
            with_arrays = general.graph.model_copy(update={"constants": graph.constants})
            general = TracedProgram(with_arrays, program.constants, None)
        return general, _vectors(nodes, elements)


def _displaced(graph: Graph) -> Graph:
    """As if an earlier call had written other rows, and read other elements."""
    nodes = list(graph.nodes)
    for index, node in enumerate(nodes):
        starts = (-1 - index, *getattr(node, "starts", ())[1:])
        if isinstance(node, UpdateSlice) and not any(node.starts[1:]):
            nodes[index] = node.model_copy(update={"starts": starts})
        elif isinstance(node, Slice) and node.limits == tuple([at + 1 for at in node.starts]):
            limits = tuple([at + 1 for at in starts])
            nodes[index] = node.model_copy(update={"starts": starts, "limits": limits})
    return graph.model_copy(update={"nodes": tuple(nodes)})


def _remember(known: dict[bytes, Any], key: bytes, entry: Any) -> None:
    for oldest in list(known)[: 1 - _MAX_SWEEPS]:
        known.pop(oldest, None)
    known[key] = entry


def _skeleton(graph: Graph) -> bytes:
    """A hash of all but the values of constants and captured arrays, and the starts of slices."""
    document = graph.document()
    for captured in document.get("constants", ()):
        del captured["digest"]
    for index, starts in slice_starts(graph).items():
        node = document["nodes"][index]
        node["starts"] = [a - b for a, b in zip(node.pop("limits", starts), starts, strict=True)]
    waiting = [document]
    while waiting:
        for node in waiting.pop()["nodes"]:
            node.pop("value", None)
            waiting += [each for each in node.values() if type(each) is dict]
    return hashlib.sha256(to_json(document)).digest()


def _elements(sweep: _Sweep, nodes: Sequence[Constant], values: Sequence[str]) -> list[int | None]:
    vectors: dict[str, dict[Any, int]] = {}
    elements: list[int | None] = []
    for node, value, first, element in zip(nodes, values, *sweep[:2], strict=True):
        if element is None and value == first:
            elements.append(None)
        else:
            vector = vectors.setdefault(node.dtype, {})
            elements.append(vector.setdefault((first, element, value), len(vector)))
    return elements


def _vectors(nodes: Sequence[Constant], elements: Sequence[int | None]) -> list[Array]:
    vectors: dict[str, list[Array]] = {}
    for node, element in zip(nodes, elements, strict=True):
        if element is not None and element == len(vector := vectors.setdefault(node.dtype, [])):
            vector.append(node.scalar())
    return [np.stack(vector) for vector in vectors.values()]
