"""Where a graph rounds: how coarsely, and a rewrite that makes it round another way."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from joulewire_protocol.comparison.tolerance import DEFAULT_RTOL
from joulewire_protocol.graph import (
    Binary,
    Block,
    Compare,
    Constant,
    Node,
    Reshape,
    Select,
    Slice,
    Unary,
    blocks_of,
)
from joulewire_protocol.graph.blocks import block_arguments
from joulewire_protocol.graph.primitive import INEXACT, Types
from joulewire_protocol.tensors import Array, Dtype, TensorType, kind_of, real_dtype

# The size of a nudge to a 32- or 64-bit value, in units of its dtype's epsilon. It dwarfs honest
# rounding, so that it upsets the same near-ties, and is a hundredth of the rounding to tf32.
NUDGE_EPSILONS = 32

_SUMS = {"reduce", "cumulative", "reduce_window", "scatter", "dot_general", "convolution"}
_ALGORITHMS = {"fft", "cholesky", "lu", "triangular_solve", "qr", "svd", "eigh"}
_EXACT_FUNCTIONS = {
    *("abs", "negate", "sign", "floor", "ceil", "round_nearest_even", "real", "imag"),
    *("remainder", "maximum", "minimum", "complex"),
}
_NOISE_OFFSETS = 4093  # a prime: each nudge starts at another place in its noise


def _rounds(node: Node, operands: Types) -> bool:
    """Whether the node's floating-point results can be inexact."""
    if node.op in _SUMS:
        return getattr(node, "combine", "add") in ("add", "multiply")
    if isinstance(node, Unary | Binary):
        modulus = node.op == "abs" and operands[0].dtype.kind == "c"
        return modulus or node.op not in _EXACT_FUNCTIONS
    return operands[0].dtype.kind != "b" if node.op == "convert" else node.op in _ALGORITHMS


def default_rtols(block: Block, arguments: Types) -> list[float]:
    """For each output, the default `rtol` of the narrowest precision that went into it, or 0."""
    types, results = block.number_values(arguments)
    rtols = [0.0] * len(arguments)
    for node, numbers in zip(block.nodes, results, strict=True):
        operands = [types[number] for number in node.inputs]
        found = [rtols[number] for number in node.inputs]
        for inner in blocks_of(node).values():
            found += default_rtols(inner, block_arguments(node, operands))
        if _rounds(node, operands):
            names = [real_dtype(types[number].dtype).name for number in numbers]
            found += [DEFAULT_RTOL.get(n, 0.0) for n in (*names, getattr(node, "precision", ""))]
        rtols += [max(found, default=0.0)] * len(numbers)
    return [rtols[number] for number in block.outputs]


class Nudged:
    """A block that disturbs its values wherever two correct executors may round differently.

    It takes the original's arguments, then one array of factors near 1 for each dtype it nudges.
    """

    def __init__(self, block: Block, arguments: Types) -> None:
        sizes: dict[Dtype, int] = {}
        _measure(block, arguments, sizes)
        self.noise_types = [TensorType(dtype, (n + _NOISE_OFFSETS,)) for dtype, n in sizes.items()]
        self.block = _Rewriter(arguments, self.noise_types).rewrite(block)

    def noise(self, seed: int, sign: int) -> list[Array]:
        """The same seed with the other sign pushes every value the other way."""
        random, arrays = np.random.default_rng(seed), []
        for dtype, (size,) in self.noise_types:
            parts = 2 if dtype.kind == "c" else 1
            epsilon = float(_limits(dtype).eps) * (NUDGE_EPSILONS if dtype.itemsize > 2 else 1)
            factors = random.uniform(-epsilon, epsilon, size * parts)
            factors *= sign
            factors[::parts] += 1
            arrays.append(factors.astype(real_dtype(dtype), copy=False).view(dtype))
        return arrays


def _limits(dtype: Dtype) -> Any:
    return ml_dtypes.finfo(real_dtype(dtype))  # type: ignore[no-untyped-call]


def _nudges(node: Node, operands: Types) -> tuple[bool, bool]:
    """Whether to nudge the node's operands, and whether its results."""
    if node.op == "while":
        return True, True  # and nothing inside, where noise could keep it from ever converging
    if not _rounds(node, operands) or node.op in ("add", "subtract", "convert"):
        return False, False  # IEEE 754 fixes these three; a product may be fused into a sum
    # Cancellation inside a sum or a factorisation shows only when its operands move.
    return node.op in _SUMS or node.op in _ALGORITHMS, True


def _measure(block: Block, arguments: Types, sizes: dict[Dtype, int]) -> None:
    """Notes the most elements that any nudged value of each dtype has."""
    types, numbered = block.number_values(arguments)
    for node, numbers in zip(block.nodes, numbered, strict=True):
        operands, results = [types[n] for n in node.inputs], [types[n] for n in numbers]
        before, after = _nudges(node, operands)
        for each in operands * before + results * after:
            if kind_of(each.dtype) in INEXACT:
                sizes[each.dtype] = max(sizes.get(each.dtype, 0), each.size)
        for inner in () if before else blocks_of(node).values():
            _measure(inner, block_arguments(node, operands), sizes)


class _Rewriter:
    def __init__(self, arguments: Types, noise_types: Types) -> None:
        self._arguments, self._noise_types = arguments, noise_types
        self._noise = {each.dtype: len(arguments) + i for i, each in enumerate(noise_types)}
        self._nodes: list[Node] = []
        self._count = len(arguments) + len(noise_types)

    def rewrite(self, block: Block) -> Block:
        types, numbered = block.number_values(self._arguments)
        renumbered = list(range(len(self._arguments)))
        for node, numbers in zip(block.nodes, numbered, strict=True):
            operands, results = [types[n] for n in node.inputs], [types[n] for n in numbers]
            before, after = _nudges(node, operands)
            inputs = [renumbered[number] for number in node.inputs]
            changes: dict[str, Any] = {}
            if before:
                inputs = self._nudge_each(node, inputs, operands)
            elif nested := blocks_of(node):
                inner_arguments = block_arguments(node, operands)
                for name, inner in nested.items():
                    changes[name] = _Rewriter(inner_arguments, self._noise_types).rewrite(inner)
                inputs += self._noise.values()
            first = self._add(
                node.model_copy(update=changes | {"inputs": tuple(inputs)}), len(numbers)
            )
            made = range(first, first + len(numbers))
            renumbered += self._nudge_each(node, made, results) if after else made
        outputs = tuple(renumbered[number] for number in block.outputs)
        return Block(nodes=tuple(self._nodes), outputs=outputs)

    def _add(self, node: Node, result_count: int = 1) -> int:
        self._nodes.append(node)
        self._count += result_count
        return self._count - result_count

    def _nudge_each(self, node: Node, numbers: Sequence[int], types: Types) -> list[int]:
        # Counting, and arithmetic on whole numbers, is exact on every executor.
        keep_whole = node.op in _SUMS or node.op in ("multiply", "divide", "sqrt", "while")
        return [
            self._nudge(number, each, keep_whole) if kind_of(each.dtype) in INEXACT else number
            for number, each in zip(numbers, types, strict=True)
        ]

    def _nudge(self, value: int, kind: TensorType, keep_whole: bool) -> int:
        add, start = self._add, self._count * 31 % _NOISE_OFFSETS
        noise = (self._noise[kind.dtype],)
        flat = add(Slice(inputs=noise, starts=(start,), limits=(start + kind.size,), strides=(1,)))
        factors = add(Reshape(inputs=(flat,), shape=kind.shape))
        nudged = add(Binary(op="multiply", inputs=(value, factors)))
        if not keep_whole or kind.dtype.kind == "c":
            return nudged
        # Near the end of the significand, values are whole numbers by rounding alone.
        limit = np.array(2.0 ** (_limits(kind.dtype).nmant - 3), kind.dtype)
        size = add(Unary(op="abs", inputs=(value,)))
        capped = add(Binary(op="minimum", inputs=(size, add(Constant.of(limit, kind.shape)))))
        floor = add(Unary(op="floor", inputs=(capped,)))
        whole = add(Compare(direction="EQ", inputs=(floor, size)))
        return add(Select(inputs=(whole, value, nudged)))
