"""Fits a trend and a yearly cycle by least squares, with the coefficients' standard errors."""

import numpy as np


def least_squares(years, readings):
    phase = 2 * np.pi * years
    design = np.column_stack([np.ones_like(years), years, np.sin(phase), np.cos(phase)])
    coefficients = np.linalg.lstsq(design, readings, rcond=None)[0]
    residuals = readings - design @ coefficients
    variance = residuals @ residuals / (len(years) - design.shape[1])
    errors = np.sqrt(variance * np.diag(np.linalg.inv(design.T @ design)))
    return {"coefficients": coefficients, "errors": errors}


def inputs():
    random = np.random.default_rng(0)
    years = np.sort(random.uniform(0, 20, 5000))
    return years, 315 + 1.5 * years + 3 * np.sin(2 * np.pi * years) + random.normal(size=5000)
