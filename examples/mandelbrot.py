"""How many steps each point of the complex plane takes to escape."""

import numpy as np


def mandelbrot(x, y, steps):
    c = x + 1j * y[:, None]
    z = np.zeros_like(c)
    escape = np.zeros(c.shape, dtype=np.int32)
    for step in range(steps):
        inside = abs(z) < 2
        escape[inside] = step
        z[inside] = z[inside] ** 2 + c[inside]
    return escape


def inputs():
    return np.linspace(-2.01, 0.61, 120), np.linspace(-1.13, 1.17, 90), 20
