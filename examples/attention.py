"""Scaled dot-product attention, as plain NumPy."""

import numpy as np


def attention(q, k, v):
    scores = q @ np.swapaxes(k, -1, -2) / q.shape[-1] ** 0.5
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True) @ v


def inputs():
    random = np.random.default_rng(0)
    return tuple(random.standard_normal((8, 256, 64), np.float32) for _ in range(3))
