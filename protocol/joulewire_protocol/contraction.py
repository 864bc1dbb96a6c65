"""`dot_general` on plain arrays, as one `np.matmul` over views of the operands."""

import math
from collections.abc import Sequence

import numpy as np

from joulewire_protocol.graph.primitive import is_half
from joulewire_protocol.graph.reductions import DotGeneral, OperandPrecision
from joulewire_protocol.tensors import DTYPES, Array

# A stack of matrices with fewer rows than this is slower than copying it into one matrix.
_FEWEST_STACKED_ROWS = 32


def contract(node: DotGeneral, lhs: Array, rhs: Array, out: Array | None = None) -> Array:
    """The result of `node`, whose rule has accepted the operands' types.

    `out` has the result's dtype and shape. It may have any layout, and may overlap an operand.
    """
    dtype = lhs.dtype
    lhs, rhs = _factor(lhs, node.precision), _factor(rhs, node.precision)
    # The order of summation is free, so take the one that the larger operand has in memory.
    pairs = sorted(
        zip(node.lhs_contracting_dims, node.rhs_contracting_dims, strict=True),
        key=lambda pair: -(lhs.strides[pair[0]] if lhs.size > rhs.size else rhs.strides[pair[1]]),
    )
    left, left_free = _matrices(lhs, node.lhs_batch_dims, [pair[0] for pair in pairs])
    right, right_free = _matrices(rhs, node.rhs_batch_dims, [pair[1] for pair in pairs])

    batch = left.shape[: len(node.lhs_batch_dims)]
    free = left_free + right_free
    if out is None:
        out = np.empty(free + batch if node.batch_last else batch + free, dtype)
    ordered = out
    if node.batch_last:
        ordered = out.transpose(*range(len(free), out.ndim), *range(len(free)))

    stacked = batch + left.shape[-3:-1] + right.shape[-3:-1]
    target = _view(ordered, stacked)
    if (
        target is not None
        and lhs.dtype == dtype
        and not (np.may_share_memory(out, lhs) or np.may_share_memory(out, rhs))
        and not (node.batch_last and batch)  # BLAS cannot write matrices that interleave
    ):
        _multiply(left, right, target)
    else:
        product = np.empty(stacked, lhs.dtype)
        _multiply(left, right, product)
        ordered[...] = product.reshape(ordered.shape)
    return out


def _multiply(left: Array, right: Array, out: Array) -> None:
    """[..., a, m, k] times [..., b, n, k], into [..., a, m, b, n]."""
    multiply = np.multiply if left.shape[-1] == 1 else np.matmul
    columns = right.swapaxes(-1, -2)[..., None, :, :, :]
    multiply(left[..., None, :, :], columns, out=out.swapaxes(-2, -3), casting="no")


def _matrices(
    operand: Array, batch: Sequence[int], summed: Sequence[int]
) -> tuple[Array, tuple[int, ...]]:
    """The operand as [*batch, stack, rows, summed], and the sizes of its free axes.

    Free axes that no single stride can walk are split into a stack and rows, to spare a copy.
    """
    free = [axis for axis in range(operand.ndim) if axis not in batch and axis not in summed]
    ordered = operand.transpose(*batch, *free, *summed)
    start, end = len(batch), len(batch) + len(free)
    leading, sizes = ordered.shape[:start], ordered.shape[start:end]
    depth = math.prod(ordered.shape[end:])
    for split in range(len(sizes)):
        rows = math.prod(sizes[split:])
        if split and rows < _FEWEST_STACKED_ROWS:
            break
        view = _view(ordered, (*leading, math.prod(sizes[:split]), rows, depth))
        if view is not None:
            return view, sizes
    return ordered.reshape(*leading, 1, math.prod(sizes), depth), sizes


def _view(array: Array, shape: tuple[int, ...]) -> Array | None:
    try:
        return array.reshape(shape, copy=False)
    except ValueError:
        return None


def _factor(operand: Array, precision: OperandPrecision) -> Array:
    """The operand, rounded to `precision`, in the dtype that its products are summed in."""
    if precision == "native":
        return operand.astype(np.float32) if is_half(operand.dtype) else operand
    if operand.dtype.kind == "c":
        rounded = np.empty_like(operand, np.complex64)
        rounded.real = _factor(operand.real, precision)
        rounded.imag = _factor(operand.imag, precision)
        return rounded
    single = operand.astype(np.float32, copy=False)
    if precision != "tf32":
        return single.astype(DTYPES[precision]).astype(np.float32)
    # TF32 is float32 without its last 13 bits; ties go to even.
    bits = single.view(np.uint32)
    kept = (bits + (0xFFF + ((bits >> 13) & 1))) & 0xFFFFE000
    return np.where(np.isnan(single), single, kept.view(np.float32))
