"""A pre-norm transformer block with causal multi-head attention, on embedded tokens."""

import math

import numpy as np


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def transformer_block(tokens, weights, heads):
    x = weights["embedding"][tokens]
    length, width = x.shape
    q, k, v = (
        part.reshape(length, heads, -1).swapaxes(0, 1)
        for part in np.split(layer_norm(x) @ weights["qkv"], 3, axis=-1)
    )
    scores = q @ k.mT / math.sqrt(width / heads)
    scores = np.where(np.tri(length, dtype=bool), scores, -np.inf)
    attention = np.exp(scores - scores.max(-1, keepdims=True))
    attention /= attention.sum(-1, keepdims=True)
    x = x + np.hstack(attention @ v) @ weights["out"]
    return x + gelu(layer_norm(x) @ weights["up"]) @ weights["down"]


def inputs():
    random = np.random.default_rng(0)
    shapes = {
        "embedding": (500, 64),
        "qkv": (64, 192),
        "out": (64, 64),
        "up": (64, 256),
        "down": (256, 64),
    }
    weights = {name: random.normal(0, 0.1, shape).astype("f4") for name, shape in shapes.items()}
    return random.integers(500, size=96), weights, 4
