"""Maxwell's equations on a two-dimensional Yee grid, driven by a point source."""

import numpy as np


def wave_equation(ez, hx, hy, source):
    middle = ez.shape[0] // 2, ez.shape[1] // 2
    probe = np.empty(len(source))
    for t, pulse in enumerate(source):
        hx[:, :-1] -= 0.5 * np.diff(ez, axis=1)
        hy[:-1, :] += 0.5 * np.diff(ez, axis=0)
        ez[1:, 1:] += 0.5 * (hy[1:, 1:] - hy[:-1, 1:] - hx[1:, 1:] + hx[1:, :-1])
        ez[middle] += pulse
        probe[t] = ez[middle[0] + 2, middle[1]]
    return probe


def inputs():
    ez = np.random.default_rng(0).normal(0, 0.01, (96, 80))
    return ez, np.zeros_like(ez), np.zeros_like(ez), np.sin(np.arange(12) / 2)
