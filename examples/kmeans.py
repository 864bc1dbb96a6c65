"""Lloyd's algorithm for k-means, for a fixed number of rounds."""

import numpy as np


def kmeans(points, centres, rounds):
    centres = centres.copy()
    for _ in range(rounds):
        distances = ((points[:, None, :] - centres) ** 2).sum(axis=2)
        labels = distances.argmin(axis=1)
        for k in range(len(centres)):
            centres[k] = points[labels == k].mean(axis=0)
    return centres, labels


def inputs():
    random = np.random.default_rng(0)
    true_centres = random.uniform(-10, 10, (4, 3))
    points = np.tile(true_centres, (1250, 1)) + random.normal(size=(5000, 3))
    return points, points[:4].copy(), 4
