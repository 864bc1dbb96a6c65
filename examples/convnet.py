"""A small convolutional classifier: two convolutions with pooling, then a dense layer."""

import numpy as np


def convolve(images, kernel):
    size = kernel.shape[0]
    count, height, width, _ = images.shape
    height, width = height - size + 1, width - size + 1
    out = np.zeros((count, height, width, kernel.shape[3]), dtype=images.dtype)
    for i in range(size):
        for j in range(size):
            out += images[:, i : i + height, j : j + width] @ kernel[i, j]
    return out


def max_pool(x):
    count, height, width, channels = x.shape
    return x.reshape(count, height // 2, 2, width // 2, 2, channels).max(axis=(2, 4))


def convnet(images, weights):
    x = max_pool(np.maximum(convolve(images, weights["first"]), 0))
    x = max_pool(np.maximum(convolve(x, weights["second"]), 0))
    logits = x.reshape(len(x), -1) @ weights["dense"]
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def inputs():
    random = np.random.default_rng(0)
    shapes = {"first": (3, 3, 1, 8), "second": (3, 3, 8, 16), "dense": (576, 10)}
    weights = {name: random.normal(0, 0.1, shape).astype("f4") for name, shape in shapes.items()}
    return random.random((8, 30, 30, 1), dtype=np.float32), weights
