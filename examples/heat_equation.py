"""Heat spreading through a cube: an explicit seven-point stencil, updated in place."""

import numpy as np


def heat_equation(u, steps, diffusivity):
    for _ in range(steps):
        u[1:-1, 1:-1, 1:-1] += diffusivity * (
            u[2:, 1:-1, 1:-1]
            + u[:-2, 1:-1, 1:-1]
            + u[1:-1, 2:, 1:-1]
            + u[1:-1, :-2, 1:-1]
            + u[1:-1, 1:-1, 2:]
            + u[1:-1, 1:-1, :-2]
            - 6 * u[1:-1, 1:-1, 1:-1]
        )


def inputs():
    return np.random.default_rng(0).random((32, 32, 32)), 10, 0.1
