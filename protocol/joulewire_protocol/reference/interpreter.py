"""Runs a block's nodes in order, and its control flow.

One invariant makes writing in place safe: an array that enters or leaves a block is writable only
if the receiver is its sole owner. Within a block, `Liveness` knows which values share memory.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from joulewire_protocol.errors import ComputationError
from joulewire_protocol.graph import Block, Check, If, Node, Scan, While
from joulewire_protocol.reference.kernels import Kernel, kernel_for
from joulewire_protocol.reference.liveness import Liveness
from joulewire_protocol.tensors import Array, TensorType

_ControlFlow: TypeAlias = Callable[[list[Array]], list[Array]]
_Checkpoint: TypeAlias = Callable[[], None] | None


def read_only(array: Array) -> Array:
    """A read-only view, for an array that its owner still needs."""
    if array.flags.writeable:
        array = array.view()
        array.setflags(write=False)
    return array


class _Step(NamedTuple):
    node: Node
    kernel: Kernel
    inputs: tuple[int, ...]
    results: range
    dead_after: tuple[int, ...]  # the values to free after this step
    donated_operand: int | None  # the operand that the result may overwrite


class BlockInterpreter:
    """Runs one block. Kernels and buffer reuse are chosen once, from the arguments' types."""

    def __init__(
        self, block: Block, arguments: Sequence[TensorType], checkpoint: _Checkpoint
    ) -> None:
        self._checkpoint = checkpoint
        self._types, results = block.number_values(arguments)
        liveness = Liveness(block, self._types, results)
        self._initial: list[Any] = [None] * (len(self._types) - len(arguments))
        self._steps: list[_Step] = []
        for index, (node, numbers) in enumerate(zip(block.nodes, results, strict=True)):
            if node.op == "constant":
                constant = np.broadcast_to(node.scalar(), node.shape)
                self._initial[numbers[0] - len(arguments)] = constant
                continue
            kernel = self._kernel(index, node, numbers, liveness)
            dead_after = liveness.dead_after(index, (*node.inputs, *numbers))
            donated_operand = liveness.donated_operand(index, node, numbers.start)
            self._steps.append(
                _Step(node, kernel, node.inputs, numbers, dead_after, donated_operand)
            )

        self._outputs = block.outputs
        first_with_root = {
            liveness.roots[n]: i for i, n in reversed(list(enumerate(block.outputs)))
        }
        self._shared = sorted(set(range(len(block.outputs))) - set(first_with_root.values()))

        # A chain of in-place updates that ends in an output uses that output's buffer throughout.
        self._destinations = {number: position for position, number in enumerate(block.outputs)}
        for step in reversed(self._steps):
            if step.donated_operand is not None and step.results[0] in self._destinations:
                self._destinations[step.donated_operand] = self._destinations[step.results[0]]

    def _kernel(self, index: int, node: Node, results: range, liveness: Liveness) -> Kernel:
        operands = [self._types[number] for number in node.inputs]
        if isinstance(node, Check):
            return _check(node)
        if isinstance(node, If | While | Scan):
            roots = Counter(liveness.roots[number] for number in node.inputs)
            donated = [
                liveness.is_last_reader(index, number) and roots[liveness.roots[number]] == 1
                for number in node.inputs
            ]
            return _donating(_control_flow(node, operands, self._checkpoint), donated)
        kernel = kernel_for(node, operands, self._types[results[0]])
        if liveness.copies_slice(node, results[0]):
            return lambda *operands, out: kernel(*operands, out=None).copy()
        return kernel

    def run(self, arguments: list[Array], outputs: Sequence[Array] = ()) -> list[Array]:
        """The block's results, computed straight into `outputs` where a kernel can."""
        values, types = arguments + self._initial, self._types
        destinations = self._destinations if outputs else {}
        if (checkpoint := self._checkpoint) and not self._steps:
            checkpoint()  # an endless loop's body may have none
        for node, kernel, inputs, results, dead_after, donated_operand in self._steps:
            if checkpoint:
                checkpoint()
            out = None
            if results.start in destinations:
                out = outputs[destinations[results.start]]
            elif donated_operand is not None and values[donated_operand].flags.writeable:
                out = values[donated_operand]
            computed = kernel(*[values[number] for number in inputs], out=out)
            for number, array in zip(
                results, computed if type(computed) is list else (computed,), strict=True
            ):
                if (array.dtype, array.shape) != types[number]:
                    raise AssertionError(
                        f"{node.op} gave {TensorType.of(array)}, but its rule says {types[number]}"
                    )
                values[number] = np.asarray(array)
            computed = array = None
            for number in dead_after:
                values[number] = None
        final = [values[number] for number in self._outputs]
        if not outputs:
            for position in self._shared:
                final[position] = final[position].copy()
        return final


def _check(node: Check) -> Kernel:
    def check(condition: Array, detail: Array | int = 0, *, out: Array | None) -> list[Array]:
        if not condition:
            raise ComputationError(node.describe(int(detail)))
        return []

    return check


def _donating(flow: _ControlFlow, donated: Sequence[bool]) -> Kernel:
    """Passes the `donated` operands as they are, and the others as read-only views."""

    def kernel(*operands: Array, out: Array | None) -> list[Array]:
        arguments = [
            each if own else read_only(each) for each, own in zip(operands, donated, strict=True)
        ]
        # A read-only result may be a view of an operand, which can be overwritten later.
        return [each if each.flags.writeable else each.copy() for each in flow(arguments)]

    return kernel


def _control_flow(
    node: If | While | Scan, operands: Sequence[TensorType], checkpoint: _Checkpoint
) -> _ControlFlow:
    if isinstance(node, While):
        return _while(node, operands, checkpoint)
    if isinstance(node, Scan):
        return _scan(node, operands, checkpoint)
    on_true = BlockInterpreter(node.true_branch, operands[1:], checkpoint)
    on_false = BlockInterpreter(node.false_branch, operands[1:], checkpoint)
    return lambda arguments: (on_true if arguments[0] else on_false).run(arguments[1:])


def _while(node: While, operands: Sequence[TensorType], checkpoint: _Checkpoint) -> _ControlFlow:
    cond = BlockInterpreter(node.cond, operands, checkpoint)
    body = BlockInterpreter(node.body, operands, checkpoint)
    count = len(node.body.outputs)

    def loop(arguments: list[Array]) -> list[Array]:
        carries, fixed = arguments[:count], [read_only(each) for each in arguments[count:]]
        while cond.run([read_only(carry) for carry in carries] + fixed)[0]:
            carries = body.run(carries + fixed)
        return carries

    return loop


def _scan(node: Scan, operands: Sequence[TensorType], checkpoint: _Checkpoint) -> _ControlFlow:
    body = BlockInterpreter(node.body, node.body_arguments(operands), checkpoint)
    count, end = node.carry_count, node.carry_count + node.sequence_count
    stack_types = node.infer(operands)[count:]
    iterations = range(node.length)[:: -1 if node.reverse else 1]

    def loop(arguments: list[Array]) -> list[Array]:
        views = [read_only(each) for each in arguments]
        carries, sequences, fixed = arguments[:count], views[count:end], views[end:]
        stacks = [np.empty(shape, dtype) for dtype, shape in stack_types]
        for iteration in iterations:
            results = body.run(carries + [each[iteration, ...] for each in sequences] + fixed)
            carries = results[:count]
            for stack, row in zip(stacks, results[count:], strict=True):
                stack[iteration] = row
        return carries + stacks

    return loop
