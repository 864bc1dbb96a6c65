"""Ten kernels in plain NumPy, each with inputs on which NumPy takes 10 to 500 ms."""

import numpy as np

RANDOM = np.random.default_rng(0)


def normal(*shape, dtype=np.float32, scale=1.0):
    return RANDOM.standard_normal(shape, dtype) * scale


def stencil_2d(u):
    u = u.copy()
    for _ in range(10):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u


def stencil_3d(u):
    u = u.copy()
    for _ in range(10):
        inner = u[1:-1, 1:-1, 1:-1]
        around = u[:-2, 1:-1, 1:-1] + u[2:, 1:-1, 1:-1] + u[1:-1, :-2, 1:-1] + u[1:-1, 2:, 1:-1]
        u[1:-1, 1:-1, 1:-1] = inner + 0.1 * (
            around + u[1:-1, 1:-1, :-2] + u[1:-1, 1:-1, 2:] - 6 * inner
        )
    return u


def softmax(x):
    shares = np.exp(x - x.max(axis=-1, keepdims=True))
    return shares / shares.sum(axis=-1, keepdims=True)


def n_body(positions, velocities, masses):
    offsets = positions[None, :, :] - positions[:, None, :]
    cubes = ((offsets**2).sum(axis=-1) + 0.01) ** -1.5
    velocities = velocities + 0.01 * (offsets * (cubes * masses)[:, :, None]).sum(axis=1)
    return positions + 0.01 * velocities, velocities


def k_means(points, centres):
    for _ in range(3):
        labels = ((points[:, None, :] - centres) ** 2).sum(axis=-1).argmin(axis=1)
        members = (labels[:, None] == np.arange(len(centres))).astype(points.dtype)
        centres = members.T @ points / members.sum(axis=0)[:, None]
    return centres


def mlp(x, first, second, third):
    return np.maximum(np.maximum(x @ first, 0) @ second, 0) @ third


def attention(q, k, v):
    return softmax(q @ k.transpose(0, 2, 1) / 8) @ v


def scaled_product(a, x):
    return (1.5 * a) @ x


def matmul_chain(a, b, c):
    return a @ b @ c


def fft_filter(signals, response):
    return np.fft.irfft(np.fft.rfft(signals) * response)


def cases():
    wide = {"dtype": np.float64}
    points = normal(50_000, 8, **wide)
    yield "2-D stencil, 10 steps on 1024² float64", stencil_2d, [normal(1024, 1024, **wide)]
    yield "3-D stencil, 10 steps on 100³ float64", stencil_3d, [normal(100, 100, 100, **wide)]
    yield "softmax of 4096 x 2048 float32", softmax, [normal(4096, 2048)]
    bodies = [normal(1500, 3, **wide), normal(1500, 3, **wide), RANDOM.random(1500)]
    yield "n-body step, 1,500 bodies", n_body, bodies
    yield "k-means, 3 steps, 50,000 x 8 into 16", k_means, [points, points[:16]]
    layers = [normal(1024, width, scale=1 / 32) for width in (1024, 1024, 10)]
    yield "MLP, 1024 x 1024, three layers", mlp, [normal(1024, 1024), *layers]
    yield "attention, 16 x 512 x 64", attention, [normal(16, 512, 64) for _ in range(3)]
    scaled = [normal(4096, 4096, **wide), normal(4096, **wide)]
    yield "scaled 4096² float64 matrix times a vector", scaled_product, scaled
    chain = [normal(1024, 1024, scale=1 / 32, **wide) for _ in range(3)]
    yield "chain of three 1024² float64 matrices", matmul_chain, chain
    filtered = [normal(128, 16384, **wide), RANDOM.random(8193)]
    yield "FFT filter, 128 x 16384 float64", fft_filter, filtered
