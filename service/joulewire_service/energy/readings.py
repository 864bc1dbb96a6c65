"""One meter's recent readings, and what a second of a job's time cost between each two.

The sampler's thread writes here and the event loop reads, with no lock: each attribute has one
writer, and `readings` is only appended to or replaced whole.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from joulewire_service.energy.idle import IdlePower, Interval

# A job's use of the device: its start, its end, and the share of the device it was charged for.
Span = tuple[float, float, float]

MOST_READINGS = 4096
# Below this, a job's energy drowns in the noise of an interval's idle power.
_LEAST_TELLING_SECONDS = 0.002
_MEMORY_SECONDS = 0.2
# Readings are stamped inexactly, so a device at its limit can seem to be above it.
_CEILING_SLACK = 1.5


class Reading(NamedTuple):
    """An instant at which the counter moved. All but the first two fields are running totals."""

    time: float
    blur_seconds: float  # how far the true instant may be from `time`
    updates: int = 0
    joules: float = 0.0
    lost_seconds: float = 0.0
    # What a job would have been charged had it run all the time, and the idle part of that.
    charge_joules: float = 0.0
    idle_charge_joules: float = 0.0
    guessed_joules: float = 0.0  # the part of `joules` that stands in for lost readings


class History:
    def __init__(self, limit_watts: float | None, headroom_watts: float) -> None:
        """Without a limit, the device is taken to draw up to `headroom_watts` above idle."""
        self.readings: list[Reading] = []
        self.idle_watts = 0.0
        self.floor_watts = 0.0
        self.ceiling_watts = 0.0
        # Above idle, while the jobs that ended between two readings were running.
        self.short_job_watts = 0.0
        self._limit_watts = limit_watts
        self._headroom_watts = headroom_watts
        self._peak_watts = 0.0
        self._idle = IdlePower()
        self._last_busy = float("-inf")
        self._learned_seconds = 0.0

    def record(
        self,
        time: float,
        blur_seconds: float,
        joules: float | None,
        ended: Sequence[Span],
        running_since: Sequence[float],
    ) -> tuple[float, float]:
        """Add a reading (None: a lost one). Returns the ended jobs' joules, and nobody's."""
        if not self.readings or (joules is None and not self.ceiling_watts):
            self.readings = [Reading(time, blur_seconds)]
            return 0.0, 0.0
        last = self.readings[-1]
        seconds = time - last.time
        blur = blur_seconds + last.blur_seconds
        spans = [*ended, *((start, time, 1.0) for start in running_since)]
        self._last_busy = max([self._last_busy, *(end for _, end, _ in spans)])
        job_seconds, busy_seconds, _ = _occupancy(spans, last.time, time)
        lost = joules is None
        if joules is None:
            joules = self.idle_watts * seconds
        else:
            interval = Interval(joules, seconds, blur, busy_seconds)
            self._learn_range(interval, quiet=self._last_busy < last.time - blur)

        ended_seconds, _, charged_seconds = _occupancy(ended, last.time, time)
        watts = idle_watts = 0.0
        if job_seconds:
            most_watts = (self.ceiling_watts - self.idle_watts) * _CEILING_SLACK
            dynamic_watts = min((joules - self.idle_watts * seconds) / busy_seconds, most_watts)
            share = busy_seconds / job_seconds
            idle_watts = min(self.idle_watts, joules / seconds) * share
            watts = idle_watts + max(dynamic_watts, 0.0) * share
            if not lost and ended_seconds >= _LEAST_TELLING_SECONDS:
                # Noise below idle power must count too, or the mean would be too high.
                due = (self.idle_watts + max(dynamic_watts, -most_watts)) * share * ended_seconds
                self._learn_short_jobs(due / charged_seconds - self.idle_watts, charged_seconds)

        self.readings.append(
            Reading(
                time,
                blur_seconds,
                last.updates + (not lost),
                last.joules + joules,
                last.lost_seconds + seconds * lost,
                last.charge_joules + watts * seconds,
                last.idle_charge_joules + idle_watts * seconds,
                last.guessed_joules + joules * lost,
            )
        )
        if len(self.readings) > MOST_READINGS:
            self.readings = _thin(self.readings, min(running_since, default=time))
        return watts * ended_seconds, joules - watts * job_seconds

    def _learn_range(self, interval: Interval, *, quiet: bool) -> None:
        self._idle.learn(interval, quiet=quiet)
        self.idle_watts, self.floor_watts = self._idle.watts, self._idle.floor_watts
        joules, seconds, blur, _ = interval
        self._peak_watts = max(self._peak_watts, joules / (seconds + blur))
        # Jobs that fill little of an interval draw far more than its mean.
        seen_watts = max(self._peak_watts - self.idle_watts, self.short_job_watts)
        guess = self.idle_watts + max(self._headroom_watts, 2 * seen_watts)
        self.ceiling_watts = max(self._limit_watts or guess, self._peak_watts, self.idle_watts)

    def _learn_short_jobs(self, watts: float, seconds: float) -> None:
        self._learned_seconds = min(self._learned_seconds + seconds, _MEMORY_SECONDS)
        gain = min(seconds / self._learned_seconds, 1.0)
        self.short_job_watts = max(self.short_job_watts + gain * (watts - self.short_job_watts), 0)


def _occupancy(spans: Sequence[Span], start: float, end: float) -> tuple[float, float, float]:
    """Between two times: the spans' summed length, their union, and their sum by share."""
    total = union = by_share = 0.0
    reached = start
    for low, high, share in sorted(spans):
        low, high = max(low, start), min(high, end)
        if high > low:
            total += high - low
            by_share += (high - low) * share
            union += max(high - max(low, reached), 0.0)
            reached = max(reached, high)
    return total, union, by_share


def _thin(readings: list[Reading], oldest_start: float) -> list[Reading]:
    """Keep the newest readings, and an even sample of those that a running job still needs."""
    quarter = MOST_READINGS // 4
    needed = readings[max(bisect_left(readings, (oldest_start,)) - 1, 0) : -quarter]
    step_seconds = (readings[-1].time - oldest_start) / quarter
    kept = needed[:2]
    for reading in needed[2:]:
        if reading.time - kept[-1].time >= step_seconds:
            kept.append(reading)
    return kept + readings[-quarter:]
