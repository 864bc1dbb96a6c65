"""Elementwise primitives: a ufunc wherever one has the primitive's meaning."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from joulewire_protocol.graph import BinaryOp, UnaryOp
from joulewire_protocol.graph.primitive import is_half
from joulewire_protocol.tensors import Array, Dtype, complex_dtype, kind_of

UFUNCS: dict[UnaryOp | BinaryOp, np.ufunc] = {
    "abs": np.absolute, "negate": np.negative, "sign": np.sign, "not": np.invert,
    "floor": np.floor, "ceil": np.ceil, "round_nearest_even": np.rint,
    "sqrt": np.sqrt, "cbrt": np.cbrt,
    "exponential": np.exp, "exponential_minus_one": np.expm1, "exp2": np.exp2,
    "log": np.log, "log_plus_one": np.log1p, "log2": np.log2, "log10": np.log10,
    "sine": np.sin, "cosine": np.cos, "tan": np.tan,
    "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan, "atan2": np.arctan2,
    "sinh": np.sinh, "cosh": np.cosh, "tanh": np.tanh,
    "asinh": np.arcsinh, "acosh": np.arccosh, "atanh": np.arctanh,
    "add": np.add, "subtract": np.subtract, "multiply": np.multiply, "divide": np.divide,
    "remainder": np.fmod, "power": np.power, "maximum": np.maximum, "minimum": np.minimum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "shift_left": np.left_shift, "shift_right_arithmetic": np.right_shift,
}  # fmt: skip

SPECIAL = {
    "logistic": "expit", "erf": "erf", "erfc": "erfc", "erf_inv": "erfinv",
    "lgamma": "gammaln", "digamma": "digamma",
}  # fmt: skip

COMPARISONS: dict[str, np.ufunc] = {
    "EQ": np.equal, "NE": np.not_equal,
    "LT": np.less, "LE": np.less_equal, "GT": np.greater, "GE": np.greater_equal,
}  # fmt: skip


def _ufunc(op: UnaryOp | BinaryOp) -> Any:
    if op not in SPECIAL:
        return UFUNCS[op]
    from scipy import special

    return getattr(special, SPECIAL[op])


def _bits(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def _complex(real: Array, imag: Array) -> Array:
    joined = np.empty(real.shape, complex_dtype(real.dtype))
    joined.real, joined.imag = real, imag
    return joined


_COMPOSED: dict[str, Callable[..., Any]] = {
    "real": np.real,
    "imag": np.imag,
    "complex": _complex,
    "popcnt": lambda x: np.bitwise_count(_bits(x)).astype(x.dtype),
    "shift_right_logical": lambda x, count: (_bits(x) >> _bits(count)).view(x.dtype),
}
_COMPOSED_FOR_INTEGERS: dict[str, Callable[..., Any]] = {
    "divide": lambda x, y: (x - np.fmod(x, y)) // y,
    "power": lambda x, y: np.where(y < 0, 0, np.power(x, np.maximum(y, 0))),
}


@cache
def arithmetic(op: UnaryOp | BinaryOp, dtype: Dtype) -> Callable[..., Any]:
    composed = _COMPOSED | _COMPOSED_FOR_INTEGERS if dtype.kind in "iu" else _COMPOSED
    if op in composed:
        function = composed[op]
        return lambda *operands, out: function(*operands)
    if is_half(dtype):
        return partial(_through_float32, _ufunc(op))
    # Without "no", `out` would hide a result of the wrong dtype.
    return partial(_ufunc(op), casting="no")


def _through_float32(ufunc: np.ufunc, *operands: Array, out: Array | None) -> Any:
    if out is None:
        out = np.empty(operands[0].shape, operands[0].dtype)
    return ufunc(*operands, out=out, dtype=np.float32, casting="unsafe")


def convert(dtype: Dtype, x: Array, out: Array | None) -> Array:
    if out is None:
        out = np.empty_like(x, dtype)
    if kind_of(x.dtype) != "f" or dtype.kind not in "iu":
        np.copyto(out, x, casting="unsafe")
        return out
    limits = np.iinfo(dtype)
    x = x.astype(np.float32) if is_half(x.dtype) else x
    np.copyto(out, x, casting="unsafe")
    # Both bounds are zero or a power of two, so they are exact as floats.
    out[x >= float(limits.max + 1)] = limits.max
    out[x <= float(limits.min)] = limits.min
    out[np.isnan(x)] = 0
    return out
