"""onnxruntime's fused attention operators, in the forms that its transformer optimiser writes."""

from typing import Any, Literal

import numpy as np

from joulewire_protocol.errors import UnsupportedError
from joulewire_tracer.onnx.operators.common import arange, diagonals, plus
from joulewire_tracer.onnx.operators.products import matmul
from joulewire_tracer.onnx.operators.reductions import softmax
from joulewire_tracer.onnx.operators.shapes import pieces
from joulewire_tracer.onnx.registry import MICROSOFT, Tensor, operator


def _heads(x: Any, count: int) -> Any:
    if x.ndim not in (3, 4):
        raise UnsupportedError("queries, keys and values must not be packed together")
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], count, x.shape[2] // count).swapaxes(1, 2)


def _visible(mask: Any, batch: int, length: int) -> Any:
    """A mask of keys, or each row's number of them, ready to broadcast over the scores."""
    if mask.shape == (batch,):
        return arange(length) < mask[:, None, None, None]
    if mask.ndim in (2, 3) and mask.shape[-1] == length:
        return mask.reshape(len(mask), 1, -1, length) > 0
    raise UnsupportedError(f"a mask of shape {list(mask.shape)} is neither lengths nor flags")


def _attended(
    q: Any, k: Any, v: Any, mask: Any, bias: Any, scale: float, causal: int, masked: float
) -> Any:
    (batch, _, count, size), length = q.shape, k.shape[2]
    scores = plus(q @ k.mT * (scale or size**-0.5), bias)
    if mask is not None:
        scores = np.where(_visible(mask, batch, length), scores, scores + masked)
    if causal:
        ahead = diagonals(count, length) > length - count
        scores = np.where(ahead, np.finfo(scores.dtype).min, scores)
    return (softmax(scores, -1) @ v).swapaxes(1, 2).reshape(batch, count, -1)


@operator("Attention", domain=MICROSOFT, wide=True, folds=False)
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor = None,
    mask: Tensor = None,
    past: Tensor = None,
    score_bias: Tensor = None,
    *,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: list[int] | None = None,
    scale: float = 0.0,
    unidirectional: int = 0,
    output_count: int,
) -> Any:
    sizes = qkv_hidden_sizes or [weights.shape[1] // 3] * 3
    q, k, v = (
        _heads(each, num_heads) for each in pieces(plus(matmul(x, weights), bias), sizes, -1)
    )
    if past is not None:
        k, v = np.concatenate([past[0], k], 2), np.concatenate([past[1], v], 2)
    y = _attended(q, k, v, mask, score_bias, scale, unidirectional, mask_filter_value)
    return (y, np.stack([k, v])) if output_count > 1 else y


@operator("MultiHeadAttention", domain=MICROSOFT, wide=True, folds=False)
def multi_head_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor = None,
    mask: Tensor = None,
    score_bias: Tensor = None,
    past_k: Tensor = None,
    past_v: Tensor = None,
    *,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Any:
    if bias is not None:
        size = q.shape[-1]
        q = q + bias[:size]
        if k.ndim == 3:  # keys and values that are already split into heads have had theirs
            k, v = k + bias[size : 2 * size], v + bias[2 * size :]
    q, k, v = (_heads(each, num_heads) for each in (q, k, v))
    if past_k is not None:
        k, v = np.concatenate([past_k, k], 2), np.concatenate([past_v, v], 2)
    return _attended(q, k, v, mask, score_bias, scale, unidirectional, mask_filter_value), k, v
