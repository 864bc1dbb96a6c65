"""Finds the values that must be known to make a graph, by walking back from their uses."""

from collections.abc import Mapping
from typing import TypeAlias

from joulewire_tracer.onnx.nodes import Node, Subgraph
from joulewire_tracer.onnx.registry import Known, Typed

# Each value that must be known, with the label of a node whose shape it decides.
Demands: TypeAlias = dict[str, str]

# The inputs that decide a shape in the operators that onnx defines by a function.
_DEFINED = {
    "AffineGrid": 1, "BlackmanWindow": 0, "CenterCropPad": 1, "HammingWindow": 0, "HannWindow": 0,
    "Unpack": 1,
}  # fmt: skip


class Shaping:
    def __init__(self, model: Subgraph) -> None:
        self.blockers: dict[Node, str] = {}
        self._seen: dict[tuple[Subgraph, frozenset[int]], Demands] = {}
        self.demands = self._walk(model, {})
        # Branches on a flag often differ in shape, and a flag has only two values to compile for.
        flags = [node for node in model.nodes if node.is_control and node.op == "If"]
        self.demands |= {name: node.label for node in flags for name in node.inputs}

    def _walk(self, graph: Subgraph, outputs: Mapping[int, str]) -> Demands:
        key = graph, frozenset(outputs)
        if key not in self._seen:
            demands = {name: outputs[i] for i, name in enumerate(graph.outputs) if i in outputs}
            for node in reversed(graph.nodes):
                wanted = {
                    i: demands[name] for i, name in enumerate(node.outputs) if name in demands
                }
                places = self._inputs(node, wanted, demands)
                demands |= {n: places[i] for i, n in enumerate(node.inputs) if n and i in places}
            outer = [name for name in (*graph.inputs, *graph.free) if name not in graph.constants]
            self._seen[key] = {name: demands[name] for name in outer if name in demands}
        return self._seen[key]

    def _within(self, graph: Subgraph, outputs: dict[int, str], outer: Demands) -> dict[int, str]:
        """The demands on a subgraph's inputs. Those on the values around it go into `outer`."""
        demands = self._walk(graph, outputs)
        outer |= {name: demands[name] for name in graph.free if name in demands}
        return {i: demands[name] for i, name in enumerate(graph.inputs) if name in demands}

    def _inputs(self, node: Node, wanted: dict[int, str], outer: Demands) -> dict[int, str]:
        """The demands on a node's inputs, given those on its outputs."""
        user = next(iter(wanted.values()), None)
        if node.body is not None:
            return self._within(node.body, wanted, {})
        if node.is_control and node.op == "If":
            for branch in node.subgraphs:
                self._within(branch, wanted, outer)
            return {0: user} if user else {}
        if node.is_control and node.subgraphs:
            return self._repeated(node, wanted, outer)
        places = range(len(node.inputs))
        if node.operator is None:
            own = {_DEFINED[node.op]: node.label} if node.op in _DEFINED else {}
            return own | (dict.fromkeys(places, user) if user and node.schema else {})
        if user and not node.operator.folds:
            self.blockers[node] = (
                f"the shape of {user} depends on the values that {node.label} computes"
            )
            user = None
        roles = {place: node.operator.role(place) for place in places}
        own = {place: node.label for place, role in roles.items() if role is Known}
        return own | {place: user for place, role in roles.items() if user and role is not Typed}

    def _repeated(self, node: Node, wanted: dict[int, str], outer: Demands) -> dict[int, str]:
        """A loop is unrolled if a shape depends on its steps, so its length must then be known."""
        body, is_loop = node.subgraphs[0], node.op == "Loop"
        # A Loop's body takes (step, condition, *carries) and gives (condition, *carries, *rows).
        shift = int(is_loop)
        node.decides_shape |= bool(wanted)
        scanned = node.attributes.get("num_scan_inputs", 0)
        end = len(body.inputs) - (scanned if isinstance(scanned, int) else 0)
        outputs = {place + shift: user for place, user in wanted.items()}
        while True:
            inputs = self._within(body, outputs, outer)
            more = {place - shift: user for place, user in inputs.items() if shift <= place < end}
            if is_loop and (inputs or outputs or len(body.outputs) >= end):
                more[0] = inputs[0] = inputs[1] = node.label
            if more.keys() <= outputs.keys():
                carried = {i + shift: user for i, user in outputs.items() if i + shift < end}
                return carried | inputs
            outputs |= more
