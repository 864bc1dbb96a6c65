"""onnxruntime's fused attention operators, in the forms that its transformer optimiser writes."""

from typing import Any, Literal

import numpy as np

from joulewire_protocol.errors import UnsupportedError
from joulewire_tracer.onnx.operators.common import arange, diagonals, padded, plus
from joulewire_tracer.onnx.operators.products import matmul
from joulewire_tracer.onnx.operators.reductions import softmax
from joulewire_tracer.onnx.operators.shapes import pieces
from joulewire_tracer.onnx.registry import MICROSOFT, Known, Tensor, operator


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
    if unidirectional and q.shape[2] not in (1, k.shape[2]):
        raise UnsupportedError("a causal mask is ambiguous unless each new key has one query")
    if past_k is not None:
        k, v = np.concatenate([past_k, k], 2), np.concatenate([past_v, v], 2)
    return _attended(q, k, v, mask, score_bias, scale, unidirectional, mask_filter_value), k, v


def _rotated(x: Any, positions: Any, cos: Any, sin: Any, interleaved: int) -> Any:
    """Turns pairs of elements at the start of each head, by angles for `[batch, step]`."""
    half = cos.shape[1]
    cos, sin, turned = cos[positions][:, None], sin[positions][:, None], x[..., : 2 * half]
    a, b = (turned[..., ::2], turned[..., 1::2]) if interleaved else np.split(turned, 2, -1)
    pairs = np.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
    return np.concatenate([pairs.reshape(turned.shape), x[..., 2 * half :]], -1)


@operator("RotaryEmbedding", domain=MICROSOFT, wide=True, folds=False)
def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,  # twice the width of `cos`, if it is given
    scale: float = 1.0,  # onnxruntime ignores it
) -> Any:
    heads = _heads(x, num_heads or x.shape[-1] // (2 * cos.shape[1]))
    if rotary_embedding_dim:
        cos, sin = (each[:, : rotary_embedding_dim // 2] for each in (cos, sin))
    if positions.size == 1:
        positions = positions.reshape(1, 1) + arange(heads.shape[2])
    y = _rotated(heads, positions, cos, sin, interleaved)
    return y if x.ndim == 4 else y.swapaxes(1, 2).reshape(x.shape)


@operator("GroupQueryAttention", domain=MICROSOFT, wide=True, folds=False)
def group_query_attention(
    q: Tensor,
    k: Tensor = None,
    v: Tensor = None,
    past_k: Tensor = None,
    past_v: Tensor = None,
    last_places: Tensor = None,
    total_length: Known = None,
    cos: Tensor = None,
    sin: Tensor = None,
    *,
    do_rotary: int = 0,
    kv_num_heads: int,
    local_window_size: int = -1,
    num_heads: int,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: Literal[0, -1] = 0,
    softcap: float = 0.0,
) -> Any:
    counts = [num_heads, kv_num_heads, kv_num_heads]
    if k is None:
        q, k, v = pieces(_heads(q, sum(counts)), counts, 1)
    q, k, v = map(_heads, (q, k, v), counts)
    batch, _, count, size = q.shape
    ends = last_places.reshape(batch, 1) + 1
    starts = ends * 0 if count == total_length.item() else ends - count
    places = starts + arange(count)
    if do_rotary:
        q, k = (_rotated(each, places, cos, sin, rotary_interleaved) for each in (q, k))
    length = max(total_length.item(), 0 if past_k is None else past_k.shape[2])
    keys = arange(length)

    def present(past: Any, new: Any) -> Any:
        past = new[:, :, :0] if past is None else past
        kept = padded(past, [0, 0], [length - past.shape[2], 0])
        cache = np.where((keys < starts)[:, None, :, None], kept, 0)
        cache[arange(batch)[:, None], :, places] = new.swapaxes(1, 2)
        return cache

    k, v = present(past_k, k), present(past_v, v)
    grouped = q.reshape(batch, kv_num_heads, num_heads // kv_num_heads, count, size)
    scores = np.einsum("bhgqd,bhkd->bhgqk", grouped, k) * (scale or size**-0.5)
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    age = (places[:, :, None] - keys)[:, None, None]
    visible = (age >= 0) & (age < (length if local_window_size < 0 else local_window_size))
    weights = softmax(np.where(visible, scores, -np.inf), -1)
    return np.einsum("bhgqk,bhkd->bqhgd", weights, v).reshape(batch, count, -1), k, v
