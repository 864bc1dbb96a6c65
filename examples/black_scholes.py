"""Prices of European call and put options."""

import numpy as np
from scipy.special import ndtr


def black_scholes(spot, strike, years, rate, volatility):
    spread = volatility * np.sqrt(years)
    d1 = (np.log(spot / strike) + rate * years) / spread + spread / 2
    discounted = strike * np.exp(-rate * years)
    call = spot * ndtr(d1) - discounted * ndtr(d1 - spread)
    return call, call - spot + discounted


def inputs():
    random = np.random.default_rng(0)
    return *random.uniform(50, 150, (2, 10_000)), random.uniform(0.1, 2, 10_000), 0.03, 0.25
