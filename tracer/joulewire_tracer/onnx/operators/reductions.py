"""Reductions, running totals and the softmax family."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from joulewire_tracer.numpy.reductions import extreme
from joulewire_tracer.onnx.operators.common import along, arange, ints, widened
from joulewire_tracer.onnx.operators.elementwise import divide
from joulewire_tracer.onnx.operators.shapes import flatten
from joulewire_tracer.onnx.registry import Known, Tensor, operator


def _sum(x: Any, axes: Any) -> Any:
    return np.sum(x, axes, x.dtype, keepdims=True)


def _extreme(x: Any, axes: Any, *, highest: bool) -> Any:
    start = {} if x.size else {"initial": extreme(x.dtype, highest=not highest)}
    return (np.max if highest else np.min)(x, axes, keepdims=True, **start)


def _mean(x: Any, axes: Any) -> Any:
    total = np.sum(x, axes, keepdims=True)
    return divide(total, np.asarray(x.size // max(total.size, 1), total.dtype))


def _log_sum(shifted: Any, axes: Any) -> Any:
    """`log(sum(exp(shifted)))` where the largest is 0, without losing small terms beside its 1."""
    peaks = shifted == 0
    rest = _sum(np.where(peaks, 0, np.exp(shifted)), axes)
    return np.log1p(rest + (_sum(peaks.astype(shifted.dtype), axes) - 1))


def _log_sum_exp(x: Any, axes: Any) -> Any:
    x = x if x.dtype.kind == "f" else x.astype(np.float64)
    peak = _extreme(x, axes, highest=True)
    return np.where(np.isinf(peak), peak, _log_sum(x - peak, axes) + peak)


_REDUCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceL2": lambda x, axes: np.sqrt(_sum(x * x, axes)),
    "ReduceLogSum": lambda x, axes: np.log(_sum(x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda x, axes: _extreme(x, axes, highest=True),
    "ReduceMean": _mean,
    "ReduceMin": lambda x, axes: _extreme(x, axes, highest=False),
    "ReduceProd": lambda x, axes: np.prod(x, axes, x.dtype, keepdims=True),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
}


def _register_reduction(name: str, function: Callable[[Any, Any], Any]) -> None:
    @operator(name, wide=True)
    def reduce(
        x: Tensor, axes: Known = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Any:
        chosen = () if axes is None else normalize_axis_tuple(ints(axes), x.ndim, None, True)
        chosen = tuple(set(chosen) if chosen or noop_with_empty_axes else range(x.ndim))
        result = function(x, chosen).astype(x.dtype)
        return result if keepdims else np.squeeze(result, chosen)


def _register_search(name: str, function: Any) -> None:
    @operator(name, wide=True)
    def search(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
        if select_last_index:
            return x.shape[axis] - 1 - function(np.flip(x, axis), axis, keepdims=bool(keepdims))
        return function(x, axis, keepdims=bool(keepdims))


def _register_running(name: str, ufunc: Any) -> None:
    @operator(name, wide=True)
    def running(x: Tensor, axis: Known, *, exclusive: int = 0, reverse: int = 0) -> Any:
        direction = -1 if reverse else 1
        rows = np.moveaxis(x, axis.item(), 0)[::direction]
        if exclusive:
            rows = np.concatenate([np.full_like(rows[:1], ufunc.identity), rows[:-1]])
        return np.moveaxis(ufunc.accumulate(rows, 0, x.dtype)[::direction], 0, axis.item())


def softmax(x: Any, axis: int) -> Any:
    """Each step of 16-bit floats is rounded as onnx defines it, unless the sum would overflow."""
    wide = widened(x)
    powers = widened(np.exp(wide - _extreme(wide, axis, highest=True)).astype(x.dtype))
    total = _sum(powers, axis)
    if wide is not x:
        rounded = widened(total.astype(x.dtype))
        total = np.where(np.isinf(rounded), total, rounded)
    return (powers / total).astype(x.dtype)


def _log_softmax(x: Any, axis: int) -> Any:
    shifted = widened(x) - _extreme(widened(x), axis, highest=True)
    return (shifted - _log_sum(shifted, axis)).astype(x.dtype)


def _hardmax(x: Any, axis: int) -> Any:
    places = along(arange(x.shape[axis]), axis, x.ndim)
    return (places == np.argmax(x, axis, keepdims=True)).astype(x.dtype)


def _register_softmax(name: str, function: Callable[[Any, int], Any]) -> None:
    @operator(name)
    def normalise(x: Tensor, *, axis: int | None = None, opset: int) -> Any:
        chosen = normalize_axis_index((-1 if opset >= 13 else 1) if axis is None else axis, x.ndim)
        if opset >= 13 or chosen == x.ndim - 1:
            return function(x, chosen)
        return function(flatten(x, axis=chosen), 1).reshape(x.shape)


for _name, _function in _REDUCTIONS.items():
    _register_reduction(_name, _function)
_register_search("ArgMax", np.argmax)
_register_search("ArgMin", np.argmin)
_register_running("CumSum", np.add)
_register_running("CumProd", np.multiply)
_register_softmax("Softmax", softmax)
_register_softmax("LogSoftmax", _log_softmax)
_register_softmax("Hardmax", _hardmax)
