"""Solves a Poisson problem by conjugate gradients, looping on the server until it converges."""

import numpy as np

import joulewire as jw


def laplacian(u):
    padded = np.pad(u, 1)
    return 4 * u - padded[2:, 1:-1] - padded[:-2, 1:-1] - padded[1:-1, 2:] - padded[1:-1, :-2]


def conjugate_gradient(source, tolerance):
    def unconverged(state):
        return np.linalg.norm(state[1]) > tolerance * np.linalg.norm(source)

    def step(state):
        u, residual, direction = state
        image = laplacian(direction)
        before = np.vdot(residual, residual)
        length = before / np.vdot(direction, image)
        u += length * direction
        residual -= length * image
        return u, residual, residual + np.vdot(residual, residual) / before * direction

    return jw.while_loop(unconverged, step, (np.zeros_like(source), source, source))[0]


def inputs():
    return np.random.default_rng(0).normal(size=(72, 72)), 1e-14
