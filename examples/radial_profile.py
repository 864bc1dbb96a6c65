"""The mean brightness of an image in rings about its centre of light."""

import numpy as np


def radial_profile(image, rings):
    rows, columns = np.mgrid[: image.shape[0], : image.shape[1]]
    centre = np.average(rows, weights=image), np.average(columns, weights=image)
    radius = np.hypot(rows - centre[0], columns - centre[1])
    light, edges = np.histogram(radius, rings, weights=image)
    return (edges[:-1] + edges[1:]) / 2, light / np.histogram(radius, rings)[0]


def inputs():
    rows, columns = np.ogrid[:96, :128]
    star = 100 * np.exp(-((rows - 40) ** 2 + (columns - 70) ** 2) / 200)
    return np.random.default_rng(0).poisson(star + 1).astype(float), 16
