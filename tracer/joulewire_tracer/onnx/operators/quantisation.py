"""Conversions to and from scaled integers, and the products that are exact on them."""

from typing import Any, Unpack

import numpy as np

from joulewire_tracer.onnx.operators.common import along, arange, widened
from joulewire_tracer.onnx.operators.convolutions import Filter, conv
from joulewire_tracer.onnx.operators.products import matmul
from joulewire_tracer.onnx.ports import DTYPES_BY_CODE
from joulewire_tracer.onnx.registry import MICROSOFT, Tensor, operator


def _spread(parameter: Any, x: Any, axis: int, block_size: int = 0) -> Any:
    """A scale or zero point for the whole of `x`, each slice or each block, ready to broadcast."""
    if parameter.size == 1:
        return parameter.reshape(())
    if block_size:
        return np.take(parameter, arange(x.shape[axis]) // block_size, axis)
    return along(parameter, axis, x.ndim) if parameter.ndim == 1 else parameter


def _centred(x: Any, zero: Any, axis: int, block_size: int = 0) -> Any:
    x = x.astype(np.int32)
    return x if zero is None else x - _spread(zero, x, axis, block_size).astype(np.int32)


def _saturated(steps: Any, zero: Any, dtype: Any) -> Any:
    whole = np.rint(widened(steps))
    whole = whole if zero is None else whole + zero.astype(whole.dtype)
    return np.clip(whole, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


@operator("QuantizeLinear", folds=False)
@operator("QuantizeLinear", domain=MICROSOFT, folds=False)
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,  # bears only on 8-bit floats
) -> Any:
    dtype = DTYPES_BY_CODE.get(output_dtype, np.uint8) if zero is None else zero.dtype
    working = DTYPES_BY_CODE.get(precision, np.float64 if scale.dtype.kind == "i" else scale.dtype)
    steps = x.astype(working) / _spread(scale, x, axis, block_size).astype(working)
    return _saturated(steps, zero if zero is None else _spread(zero, x, axis, block_size), dtype)


@operator("DequantizeLinear", folds=False)
@operator("DequantizeLinear", domain=MICROSOFT, folds=False)
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Any:
    factor = widened(_spread(scale, x, axis, block_size))
    y = _centred(x, zero, axis, block_size).astype(factor.dtype) * factor
    return y.astype(DTYPES_BY_CODE.get(output_dtype, scale.dtype))


@operator("DynamicQuantizeLinear", folds=False)
def dynamic_quantize_linear(x: Tensor) -> Any:
    """onnx's own definition divides by zero when every element is zero."""
    low, high = np.min(x, initial=0), np.max(x, initial=0)
    scale = np.where(high == low, 1, (high - low) / 255)
    zero = _saturated(-low / scale, None, np.uint8)
    return _saturated(x / scale, zero, np.uint8), scale, zero


@operator("MatMulInteger", folds=False)
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor = None, b_zero: Tensor = None) -> Any:
    return matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1))


@operator("QLinearMatMul", folds=False)
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Any:
    scale = widened(_spread(a_scale, a, -2)) * widened(_spread(b_scale, b, -1)) / widened(y_scale)
    sums = matmul_integer(a, b, a_zero, b_zero)
    return _saturated(sums.astype(np.float32) * scale, y_zero, y_zero.dtype)


@operator("ConvInteger", folds=False)
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor = None,
    w_zero: Tensor = None,
    **attributes: Unpack[Filter],
) -> Any:
    return conv(_centred(x, x_zero, 1), _centred(w, w_zero, 0), **attributes)


@operator("QLinearConv", folds=False)
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor = None,
    **attributes: Unpack[Filter],
) -> Any:
    sums = conv_integer(x, w, x_zero, w_zero, **attributes)
    sums = sums if bias is None else sums + along(bias, 1, x.ndim)
    scale = x_scale * _spread(w_scale, sums, 1) / y_scale
    return _saturated(sums.astype(np.float32) * scale, y_zero, y_zero.dtype)
