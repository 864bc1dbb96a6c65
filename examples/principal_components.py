"""Principal component analysis: the variance that each leading axis explains, and the residue."""

import numpy as np


def principal_components(data, count):
    standard = (data - data.mean(axis=0)) / data.std(axis=0, ddof=1)
    variances, axes = np.linalg.eigh(np.cov(standard, rowvar=False))
    leading = axes[:, ::-1][:, :count]
    residue = np.linalg.norm(standard - standard @ leading @ leading.T, axis=1)
    return variances[::-1][:count] / variances.sum(), np.percentile(residue, [50, 90, 99])


def inputs():
    random = np.random.default_rng(0)
    hidden = random.normal(size=(1000, 3)) @ random.normal(size=(3, 12))
    return hidden + random.normal(0, 0.3, hidden.shape), 3
