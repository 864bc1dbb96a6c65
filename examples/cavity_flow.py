"""Incompressible flow in a square cavity whose lid slides, by finite differences."""

import numpy as np


def d_dx(f, h):
    return (f[1:-1, 2:] - f[1:-1, :-2]) / (2 * h)


def d_dy(f, h):
    return (f[2:, 1:-1] - f[:-2, 1:-1]) / (2 * h)


def neighbours(f):
    return f[1:-1, 2:] + f[1:-1, :-2] + f[2:, 1:-1] + f[:-2, 1:-1]


def relax_pressure(p, source, h, sweeps):
    for _ in range(sweeps):
        p[1:-1, 1:-1] = (neighbours(p) - h**2 * source) / 4
        p[:, 0], p[:, -1] = p[:, 1], p[:, -2]
        p[0], p[-1] = p[1], 0


def cavity_flow(u, v, p, steps, dt, viscosity):
    h = 2 / (len(u) - 1)
    for _ in range(steps):
        relax_pressure(p, (d_dx(u, h) + d_dy(v, h)) / dt, h, sweeps=5)
        across, up = u[1:-1, 1:-1].copy(), v[1:-1, 1:-1].copy()
        for f, gradient in ((u, d_dx(p, h)), (v, d_dy(p, h))):
            advection = across * d_dx(f, h) + up * d_dy(f, h)
            diffusion = viscosity * (neighbours(f) - 4 * f[1:-1, 1:-1]) / h**2
            f[1:-1, 1:-1] += dt * (diffusion - advection - gradient)
        u[-1, :] = 1


def inputs():
    u, v = np.random.default_rng(0).normal(0, 1e-3, (2, 65, 65))
    return u.copy(), v.copy(), np.zeros((65, 65)), 4, 0.001, 0.1
