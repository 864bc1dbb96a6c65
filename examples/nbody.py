"""One leapfrog step of gravitating bodies, and their energy after it."""

import numpy as np


def accelerations(position, mass, softening):
    offset = position[np.newaxis, :, :] - position[:, np.newaxis, :]
    pull = (np.sum(offset**2, axis=-1) + softening**2) ** -1.5
    return np.einsum("ijk,ij,j->ik", offset, pull, mass)


def nbody(position, velocity, mass, dt, softening):
    velocity += accelerations(position, mass, softening) * dt / 2
    position += velocity * dt
    velocity += accelerations(position, mass, softening) * dt / 2

    distance = np.linalg.norm(position[:, None] - position, axis=-1)
    distance[distance > 0] = 1 / distance[distance > 0]
    kinetic = 0.5 * np.sum(mass[:, None] * velocity**2)
    potential = -np.sum(np.triu(np.outer(mass, mass) * distance, 1))
    return kinetic, potential


def inputs():
    random = np.random.default_rng(0)
    return *random.normal(size=(2, 200, 3)), random.uniform(0.5, 2, 200), 0.01, 0.1
