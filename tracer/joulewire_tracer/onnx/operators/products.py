"""Matrix products. These are a model's real work, so none is ever folded."""

from math import prod
from typing import Any

import numpy as np

from joulewire_tracer.onnx.operators.common import widened
from joulewire_tracer.onnx.operators.elementwise import require_one_dtype
from joulewire_tracer.onnx.registry import Tensor, operator


@operator("MatMul", folds=False)
def matmul(a: Tensor, b: Tensor) -> Any:
    require_one_dtype(a, b)
    left, right = "i" * (a.ndim > 1), "j" * (b.ndim > 1)
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-1 - len(right)]:
        raise ValueError("the inner sizes of the two matrices differ")
    if a.ndim > 2 and b.ndim == 2:  # XLA would flatten the rows too, and copy `b` while doing so
        rows = a.reshape(prod(a.shape[:-1]), a.shape[-1])
        return matmul(rows, b).reshape(*a.shape[:-1], b.shape[1])
    # np.matmul has no loop for bfloat16, and would multiply in float32.
    return np.einsum(f"...{left}k,...k{right}->...{left}{right}", a, b)


@operator("Gemm", folds=False)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    if not a.ndim or b.ndim != 2:
        raise ValueError("the first factor must have an axis, and the second must be a matrix")
    result = widened(matmul(a.mT if transA and a.ndim > 1 else a, b.T if transB else b))
    if alpha != 1:
        result = result * alpha
    if c is not None and beta != 0:
        result = result + np.broadcast_to(
            widened(c) if beta == 1 else widened(c) * beta, result.shape
        )
    return result.astype(a.dtype)


@operator("Einsum", folds=False)
def einsum(*operands: Tensor, equation: str) -> Any:
    require_one_dtype(*operands)
    return np.einsum(equation, *operands)


@operator("Det", wide=True, folds=False)
def det(x: Tensor) -> Any:
    return np.linalg.det(x)
