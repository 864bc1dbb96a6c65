"""A band-pass filter in the frequency domain, and the strongest frequency that it keeps."""

import numpy as np


def fft_filter(signal, rate_hertz, low_hertz, high_hertz):
    spectrum = np.fft.rfft(signal - signal.mean())
    frequencies = np.fft.rfftfreq(len(signal), 1 / rate_hertz)
    spectrum[(frequencies < low_hertz) | (frequencies > high_hertz)] = 0
    return np.fft.irfft(spectrum, len(signal)), frequencies[np.argmax(np.abs(spectrum))]


def inputs():
    seconds = np.arange(8192) / 1024
    tones = np.sin(2 * np.pi * 50 * seconds) + 2 * np.sin(2 * np.pi * 300 * seconds)
    return tones + np.random.default_rng(0).normal(size=8192), 1024, 20, 100
