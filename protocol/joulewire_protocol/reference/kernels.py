"""The table from each primitive, control flow aside, to the function that computes it.

A kernel takes its operands and `out`. That is None, or a writable array of the first result's type
which the kernel is free to fill and return. It may be one of the operands, and no other is written.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias, assert_never

import numpy as np

from joulewire_protocol import graph
from joulewire_protocol.contraction import contract
from joulewire_protocol.reference import elementwise, linalg, movement, reductions
from joulewire_protocol.tensors import TensorType

Kernel: TypeAlias = Callable[..., Any]

SCIPY_MODULES = "scipy.linalg", "scipy.special"
_SCIPY_OPS = {"cholesky", "lu", "triangular_solve", *elementwise.SPECIAL}


def needs_scipy(block: graph.Block) -> bool:
    return any(node.op in _SCIPY_OPS for node, _ in block.walk())


def _ignoring_out(function: Callable[..., Any], *leading: Any) -> Kernel:
    return lambda *operands, out: function(*leading, *operands)


def kernel_for(node: graph.Node, operands: Sequence[TensorType], result: TensorType) -> Kernel:
    match node:
        case graph.Unary() | graph.Binary():
            return elementwise.arithmetic(node.op, operands[0].dtype)
        case graph.Compare():
            return elementwise.COMPARISONS[node.direction]
        case graph.Select():
            return _ignoring_out(np.where)
        case graph.Convert():
            return partial(elementwise.convert, result.dtype)
        case graph.BitcastConvert():
            return lambda x, out: x.view(result.dtype)
        case graph.Iota():
            return _ignoring_out(movement.iota, node)
        case graph.BroadcastInDim():
            return movement.broadcast(node)
        case graph.Reshape():
            return lambda x, out: x.reshape(node.shape)
        case graph.Transpose():
            return lambda x, out: x.transpose(node.permutation)
        case graph.Reverse():
            return lambda x, out: np.flip(x, node.dimensions)
        case graph.Slice():
            window = (*map(slice, node.starts, node.limits, node.strides), ...)
            return lambda x, out: x[window]
        case graph.UpdateSlice():
            return movement.update_slice(node, operands[1].shape)
        case graph.DynamicSlice():
            return _ignoring_out(movement.dynamic_slice, node)
        case graph.DynamicUpdateSlice():
            return movement.dynamic_update_slice
        case graph.Concatenate():
            return lambda *parts, out: np.concatenate(parts, node.dimension, out=out, casting="no")
        case graph.Pad():
            return partial(movement.pad, node, result.shape)
        case graph.Gather():
            return _ignoring_out(movement.gather, node)
        case graph.Scatter():
            return partial(movement.scatter, node)
        case graph.Reduce():
            return _ignoring_out(reductions.reduce, node)
        case graph.ArgReduce():
            return _ignoring_out(reductions.arg_reduce, node)
        case graph.Cumulative():
            return partial(reductions.cumulative, node)
        case graph.Sort():
            return _ignoring_out(reductions.sort, node)
        case graph.ReduceWindow():
            return _ignoring_out(reductions.reduce_window, node, result)
        case graph.DotGeneral():
            return partial(contract, node)
        case graph.Convolution():
            return _ignoring_out(reductions.convolution, node, result)
        case graph.Fft():
            return partial(linalg.fft, node)
        case graph.Cholesky():
            return _ignoring_out(linalg.cholesky)
        case graph.Lu():
            return _ignoring_out(linalg.lu)
        case graph.TriangularSolve():
            return _ignoring_out(linalg.triangular_solve, node)
        case graph.Qr():
            return _ignoring_out(linalg.qr, node)
        case graph.Svd():
            return _ignoring_out(linalg.svd, node)
        case graph.Eigh():
            return _ignoring_out(linalg.eigh)
        case graph.Constant() | graph.Check() | graph.If() | graph.While() | graph.Scan():
            raise AssertionError(f"{node.op} belongs to the interpreter")
        case _:
            assert_never(node)
