"""The Gather and Scatter families, and the other operators that take or give indices."""

from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from joulewire_protocol.tensors import kind_of
from joulewire_tracer.onnx.operators.common import along, arange
from joulewire_tracer.onnx.registry import Indices, Known, Tensor, operator

_Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@operator("Gather")
def gather(data: Tensor, indices: Indices, *, axis: int = 0) -> Any:
    return data[(*[slice(None)] * normalize_axis_index(axis, data.ndim), indices)]


def _element_key(data: Any, indices: Any, axis: int) -> tuple[Any, ...]:
    if indices.ndim != data.ndim:
        raise ValueError("the indices must have the data's rank")
    key = [along(arange(size), each, data.ndim) for each, size in enumerate(indices.shape)]
    key[normalize_axis_index(axis, data.ndim)] = indices
    return tuple(key)


def _tuple_key(data: Any, indices: Any, batch_dims: int = 0) -> tuple[Any, ...]:
    rank = indices.ndim - 1
    batch = [along(arange(data.shape[axis]), axis, rank) for axis in range(batch_dims)]
    if indices.shape[-1] > data.ndim - batch_dims:
        raise ValueError("the index tuples are longer than the data's rank")
    return (*batch, *(indices[..., place] for place in range(indices.shape[-1])))


def _scattered(data: Any, key: tuple[Any, ...], updates: Any, reduction: str) -> Any:
    if reduction == "mean":
        wide = np.float64 if kind_of(data.dtype) == "f" else f"{data.dtype.kind}8"
        totals = _scattered(data.astype(wide), key, updates.astype(wide), "add")
        counts = _scattered(np.ones_like(totals), key, np.ones_like(updates, wide), "add")
        return (totals / counts if wide is np.float64 else totals // counts).astype(data.dtype)
    result = data.copy()
    if reduction == "none":
        result[key] = updates
    else:
        _REDUCTIONS[reduction].at(result, key, updates)
    return result


@operator("GatherElements")
def gather_elements(data: Tensor, indices: Indices, *, axis: int = 0) -> Any:
    return data[_element_key(data, indices, axis)]


@operator("GatherND")
def gather_nd(data: Tensor, indices: Indices, *, batch_dims: int = 0) -> Any:
    if not indices.shape[-1] and not batch_dims:
        return np.broadcast_to(data, indices.shape[:-1] + data.shape)
    return data[_tuple_key(data, indices, batch_dims)]


@operator("ScatterElements", "Scatter")
def scatter_elements(
    data: Tensor,
    indices: Indices,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: _Reduction = "none",
) -> Any:
    return _scattered(data, _element_key(data, indices, axis), updates, reduction)


@operator("ScatterND")
def scatter_nd(
    data: Tensor, indices: Indices, updates: Tensor, *, reduction: _Reduction = "none"
) -> Any:
    return _scattered(data, _tuple_key(data, indices), updates, reduction)


@operator("TensorScatter")
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Any:
    cache, update = np.moveaxis(cache, axis, 1), np.moveaxis(update, axis, 1)
    places = arange(update.shape[1]) + (0 if starts is None else starts[:, None])
    key = arange(len(cache))[:, None], places % cache.shape[1] if mode == "circular" else places
    return np.moveaxis(_scattered(cache, key, update, "none"), 1, axis)


@operator("OneHot")
def one_hot(indices: Tensor, depth: Known, values: Tensor, *, axis: int = -1, opset: int) -> Any:
    count = int(depth.item())
    places = np.expand_dims(indices.astype(np.int64), axis)
    if opset >= 11:
        places = np.where(places < 0, places + count, places)
    return np.where(places == along(arange(count), axis, places.ndim), values[1], values[0])


@operator("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Any:
    x = np.moveaxis(x, (time_axis, batch_axis), (0, 1))
    steps = arange(len(x))[:, None]
    x = x[np.where(steps < lengths, lengths - 1 - steps, steps), arange(x.shape[1])]
    return np.moveaxis(x, (0, 1), (time_axis, batch_axis))


@operator("TopK", wide=True)
def top_k(x: Tensor, k: Known, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    count, x = k.item(), np.moveaxis(x, axis, -1)
    if not 0 <= count <= x.shape[-1]:
        raise ValueError(f"k is {count}, but the axis has {x.shape[-1]} elements")
    if largest:  # sorted backwards, so that the first of equal elements still comes first
        order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1][..., :count]
    else:
        order = np.argsort(x, kind="stable")[..., :count]
    return np.moveaxis(gather_elements(x, order, axis=-1), -1, axis), np.moveaxis(order, -1, axis)


@operator("NonZero")
def non_zero(x: Known) -> Any:
    return np.argwhere(x).T


@operator("Compress")
def compress(x: Tensor, condition: Known, *, axis: int | None = None) -> Any:
    return np.take(x, np.flatnonzero(condition), axis)


@operator("Unique")
def unique(x: Known, *, axis: int | None = None, sorted: int = 1) -> Any:
    values, firsts, inverse, counts = np.unique(x, True, True, True, axis)
    order = np.arange(len(firsts)) if sorted else np.argsort(firsts)
    inverse = np.argsort(order)[inverse.ravel()]
    return np.take(values, order, axis), firsts[order], inverse, counts[order]
