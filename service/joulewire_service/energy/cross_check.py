"""Compares a card's energy counter with its integrated power, whatever the load does meanwhile.

Power trails the counter through every change of load, which is no fault. But it never trails by
more than about a second's energy, whereas the gap that a fault makes grows without end.
"""

from collections import deque
from dataclasses import dataclass

# Since Ampere, most cards give their power as the mean of the last second.
POWER_AVERAGE_SECONDS = 1.0
# Each of the two sensors can be one update old.
_STALE_SECONDS = 0.25
_SHORTEST_AGREEMENT_SECONDS = 1.5
_MOST_STEPS = 300


@dataclass
class Gap:
    """The sums since one sensor began to run ahead of the other."""

    counted: float = 0.0
    integrated: float = 0.0
    peak_watts: float = 0.0


class CrossCheck:
    def __init__(
        self, tolerance: float, limit_watts: float, stale_seconds: float, watts: float
    ) -> None:
        """`stale_seconds` is the doubt in a step's time, and `watts` the card's power now."""
        self._tolerance, self._limit_watts = tolerance, limit_watts
        self._stale_seconds = stale_seconds
        # By the sign of integrated - counted.
        self._gaps = {sign: Gap(peak_watts=watts) for sign in (1, -1)}
        self._steps: deque[tuple[float, float, float]] = deque(maxlen=_MOST_STEPS)

    def add(self, counted: float, integrated: float, watts: float) -> Gap | None:
        """Take one step of both sensors. Returns a gap that no change of load can explain."""
        self._steps.append((counted, integrated, watts))
        for sign, gap in self._gaps.items():
            gap.counted += counted
            gap.integrated += integrated
            gap.peak_watts = max(gap.peak_watts, watts)
            excess = sign * (gap.integrated - gap.counted) - self._tolerance * gap.integrated
            # The counter can show the start of a burst of which power shows nothing yet.
            unseen_watts = gap.peak_watts if sign > 0 else self._limit_watts
            explained = gap.peak_watts * POWER_AVERAGE_SECONDS + unseen_watts * _STALE_SECONDS
            if not 0 < excess <= explained:
                self._gaps[sign] = Gap(peak_watts=watts)
            if excess > explained:
                return gap
        return None

    def agrees(self) -> bool:
        """Whether some stretch that ends now shows the sensors to be within the tolerance."""
        counted = integrated = most = 0.0
        least = float("inf")
        for step_counted, step_integrated, watts in reversed(self._steps):
            counted, integrated = counted + step_counted, integrated + step_integrated
            least, most = min(least, watts), max(most, watts)
            doubt = (most - least) * POWER_AVERAGE_SECONDS / 2 + most * self._stale_seconds
            close = abs(integrated - counted) + doubt <= self._tolerance * integrated
            if close and integrated >= most * _SHORTEST_AGREEMENT_SECONDS:
                return True
        return False
