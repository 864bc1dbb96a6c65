"""Matrix products and convolutions, at full precision unless the node asks for less."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from joulewire_protocol import graph
from joulewire_protocol.graph.primitive import is_half
from joulewire_protocol.graph.reductions import OperandPrecision
from joulewire_protocol.tensors import DTYPES, TensorType
from joulewire_service.executors.xla.values import Value


def _at_precision(
    product: Callable[..., Array], precision: OperandPrecision, platform: str, x: Array, y: Array
) -> Array:
    """`product(x, y)`, in the dtype that it is summed in."""
    if precision != "native" and x.dtype.kind == "c":
        real = partial(_at_precision, product, precision, platform)
        return lax.complex(
            real(x.real, y.real) - real(x.imag, y.imag), real(x.real, y.imag) + real(x.imag, y.real)
        )
    if precision != "native":
        x, y = x.astype(np.float32), y.astype(np.float32)
    if precision == "tf32":
        # Rounded here, so that the result is the same whether or not tensor cores are chosen.
        x, y = (lax.reduce_precision(each, exponent_bits=8, mantissa_bits=10) for each in (x, y))
        return product(x, y, precision=lax.Precision.HIGH)
    if precision != "native":
        x, y = x.astype(DTYPES[precision]), y.astype(DTYPES[precision])
    if is_half(x.dtype) and platform != "cpu":
        return product(x, y, preferred_element_type=np.float32)
    if is_half(x.dtype):
        x, y = x.astype(np.float32), y.astype(np.float32)
    return product(x, y, precision=lax.Precision.HIGHEST)


def dot_general(
    node: graph.DotGeneral, platform: str, result: TensorType, lhs: Value, rhs: Value
) -> Array:
    """Names each axis by its place in the result; summed axes come after those."""
    if lhs.array.size == 0 or rhs.array.size == 0:
        return jnp.zeros(result.shape, result.dtype)
    batch_count = len(node.lhs_batch_dims)
    first_batch = result.ndim - batch_count if node.batch_last else 0
    free_names = iter(range(0 if node.batch_last else batch_count, result.ndim))
    factors = []
    for value, batch, summed in (
        (lhs, node.lhs_batch_dims, node.lhs_contracting_dims),
        (rhs, node.rhs_batch_dims, node.rhs_contracting_dims),
    ):
        given = {axis: first_batch + place for place, axis in enumerate(batch)}
        given |= {axis: result.ndim + place for place, axis in enumerate(summed)}
        names = [
            given[axis] if axis in given else next(free_names) for axis in range(value.array.ndim)
        ]
        factors.append(_stored_form(value, names, result.ndim))
    (x, x_names), (y, y_names) = factors

    shared = sorted(set(x_names) & set(y_names))
    summed_names = [name for name in x_names if name >= result.ndim]
    batch_names = [name for name in shared if name < result.ndim]
    numbers = tuple(
        tuple(tuple(map(names.index, role)) for names in (x_names, y_names))
        for role in (summed_names, batch_names)
    )
    dot = partial(lax.dot_general, dimension_numbers=numbers)
    product = _at_precision(dot, node.precision, platform, x, y).astype(result.dtype)
    order = batch_names + [name for name in x_names + y_names if name not in shared]
    product = lax.transpose(product, [order.index(name) for name in sorted(order)])
    return lax.broadcast_in_dim(product, result.shape, sorted(order))


def _stored_form(value: Value, names: list[int], first_summed: int) -> tuple[Array, list[int]]:
    """The operand before its transposes and broadcasts, which XLA would carry out, with its names.

    The result is the same along an axis that an operand only repeats, unless it is summed.
    """
    while (node := value.node) is not None:
        if node.op == "transpose":
            names = [names[node.permutation.index(axis)] for axis in range(len(names))]
            (value,) = value.operands
        elif node.op == "broadcast_in_dim":
            (source,) = value.operands
            sizes = dict(zip(node.dimensions, source.array.shape, strict=True))
            kept = [axis for axis, size in sizes.items() if size == node.shape[axis]]
            if any(name >= first_summed and axis not in kept for axis, name in enumerate(names)):
                break
            names = [names[axis] for axis in kept]
            if len(kept) < len(sizes):
                return source.array.reshape([sizes[axis] for axis in kept]), names
            value = source
        else:
            break
    return value.array, names


def convolution(
    node: graph.Convolution, platform: str, result: TensorType, image: Array, kernel: Array
) -> Array:
    if image.size == 0:
        return jnp.zeros(result.shape, result.dtype)
    convolve = partial(
        lax.conv_general_dilated,
        window_strides=node.strides,
        padding=list(zip(node.low, node.high, strict=True)),
        rhs_dilation=node.dilations,
        feature_group_count=node.groups,
    )
    return _at_precision(convolve, node.precision, platform, image, kernel).astype(result.dtype)
