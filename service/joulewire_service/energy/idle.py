"""What a device draws with none of our jobs on it, which other processes can change."""

import math
from collections import deque
from statistics import fmean, linear_regression
from typing import NamedTuple

_MEAN_INTERVALS = 10
_FITTED_INTERVALS = 50
# Idle power wanders by itself, so only a fall to this part of it disproves what was learnt.
_DISPROVING_PART = 0.9


class Interval(NamedTuple):
    joules: float
    seconds: float
    blur_seconds: float  # how far its true length may be from `seconds`
    busy_seconds: float


class IdlePower:
    def __init__(self) -> None:
        self.watts = 0.0
        # The least that it has ever drawn at rest; zero if that is unknown or was disproved.
        self.floor_watts = 0.0
        self._quiet: deque[Interval] = deque(maxlen=_MEAN_INTERVALS)
        self._recent: deque[Interval] = deque(maxlen=_FITTED_INTERVALS)

    def learn(self, interval: Interval, *, quiet: bool) -> None:
        joules, seconds, blur_seconds, _ = interval
        self._recent.append(interval)
        if quiet:
            self._quiet.append(interval)
            self.watts = _mean_watts(list(self._quiet))
            self.floor_watts = min(self.floor_watts or math.inf, joules / seconds)
            return
        # Busy or not, a device draws at least its idle power.
        most = _mean_watts(list(self._recent)[-_MEAN_INTERVALS:])
        if seconds > blur_seconds:
            most = min(most, joules / (seconds - blur_seconds))
        if most < self.floor_watts * _DISPROVING_PART:
            self.floor_watts = 0.0
        if self.floor_watts:
            # Long jobs that draw more than short ones bend the line, and it then ends too low.
            most = min(most, max(self._fitted_watts(), self.floor_watts / _DISPROVING_PART))
        if most < self.watts * _DISPROVING_PART:
            self._quiet.clear()
        if not self._quiet:
            self.watts = min(self.watts or most, most)

    def _fitted_watts(self) -> float:
        """Where the line of power against load meets no load, plus two standard errors."""
        loads = [each.busy_seconds / each.seconds for each in self._recent]
        if len(loads) < _FITTED_INTERVALS or max(loads) - min(loads) < 0.01:
            return math.inf
        powers = [each.joules / each.seconds for each in self._recent]
        slope, fitted = linear_regression(loads, powers)
        mean_load = fmean(loads)
        noise = fmean((y - fitted - slope * x) ** 2 for x, y in zip(loads, powers, strict=True))
        leverage = fmean(x * x for x in loads) / sum((x - mean_load) ** 2 for x in loads)
        return fitted + 2 * math.sqrt(noise * leverage)


def _mean_watts(intervals: list[Interval]) -> float:
    return sum(each.joules for each in intervals) / sum(each.seconds for each in intervals)
