"""One meter's joules, shared out among the jobs that used its device.

A reply does not wait for the counter, so the last stretch of a job (all of a short one) has not
been read when the job is charged. That stretch is priced from recent readings and paid in
arrears: above idle power, only with joules that the meter has already counted for earlier such
stretches. Idle power is charged in advance, but at a discount whenever the charges are ahead of
the meter. So they never add up to more than the meter, but for the last moment.
"""

from bisect import bisect_left
from collections import deque

from joulewire_service.energy.meter import Meter
from joulewire_service.energy.model import SHORTEST_SECONDS
from joulewire_service.energy.readings import History, Reading, Span
from joulewire_service.messages.usage import Component, Window

MEASURED_UPDATES = 10
# A meter that has not moved for this long is out of service until it moves again.
STALE_SECONDS = 2.0
_LATE_SECONDS = 0.5
# Unspent joules are kept for as much as the device could draw in this time.
_ARREARS_SECONDS = 0.3
# Charges that ran ahead of the meter are taken back over this time, down to this part of idle.
_REPAYMENT_SECONDS = 0.2
_LEAST_IDLE_PART = 0.001
# A job is measured only if it is this many times longer than the doubt in its readings' times.
_MEASURED_BLURS = 5
# At its edges, a measured job is taken to draw no more than this times its own mean power.
_EDGE_FACTOR = 1.5
_OWN_RATE_SECONDS = 0.1
_MOST_ENDED_SPANS = 1 << 15

_TOO_SHORT = "too short for the counter, so priced from recent readings; a profile would measure it"
_SHARED = "other jobs were in flight, so the readings were split among them by time"


class Occupancy:
    """A job's presence on one meter's device."""

    __slots__ = ("most_jobs", "share_clock", "start")

    def __init__(self, start: float, share_clock: float) -> None:
        self.start = start
        self.share_clock = share_clock
        self.most_jobs = 1


class Account:
    def __init__(self, meter: Meter, headroom_watts: float) -> None:
        self.meter = meter
        self.history = History(meter.limit_watts, headroom_watts)
        # Written by the sampler's thread.
        self.fault: str | None = None
        self.last_loss = ""
        self._earned_joules = 0.0
        self._counted_joules = 0.0  # as `_earned_joules`, but with those that were nobody's
        self._advance_watts = 0.0
        self._carried: list[Span] = []
        # Written by the event loop.
        self._spent_joules = 0.0
        self._taken, self._taken_missed = Reading(0.0, 0.0), 0.0
        self._occupancies: list[Occupancy] = []
        self._ended: deque[Span] = deque(maxlen=_MOST_ENDED_SPANS)
        # Runs at 1/n while n jobs are present; `_changed` is when n last changed.
        self._share_clock = 0.0
        self._changed = 0.0

    def record(self, time: float, blur_seconds: float, joules: float | None) -> None:
        """Take a reading from the sampler."""
        # In this order, a job that leaves meanwhile is missed rather than paid for twice.
        ended = self._carried + [self._ended.popleft() for _ in range(len(self._ended))]
        running_since = [occupancy.start for occupancy in self._occupancies.copy()]
        self._carried = [span for span in ended if span[1] > time]
        history, spent = self.history, self._spent_joules
        earned, spare = history.record(time, blur_seconds, joules, ended, running_since)
        most = spent + history.ceiling_watts * _ARREARS_SECONDS
        self._earned_joules = min(self._earned_joules + earned, most)
        # Joules that were nobody's can settle a debt, but are not saved up.
        most = max(self._earned_joules, spent)
        self._counted_joules = min(self._counted_joules + earned + spare, most)
        discount = max(spent - self._counted_joules, 0.0) / _REPAYMENT_SECONDS
        idle_watts = history.idle_watts
        self._advance_watts = max(idle_watts - discount, idle_watts * _LEAST_IDLE_PART)

    def take_metered(self) -> tuple[float, float, float]:
        """The joules read since the last call, and their lower and upper bound."""
        history, meter = self.history, self.meter
        last = history.readings[-1] if history.readings else self._taken
        missed_joules = meter.missed_joules
        joules = last.joules - self._taken.joules
        lost_seconds = last.lost_seconds - self._taken.lost_seconds
        low = max(joules - (last.guessed_joules - self._taken.guessed_joules), 0.0)
        high = joules + history.ceiling_watts * lost_seconds + missed_joules - self._taken_missed
        self._taken, self._taken_missed = last, missed_joules
        return joules, low * meter.error_factors[0], high * meter.error_factors[1]

    def problem(self, now: float) -> str | None:
        """Why the meter is out of service, if it is."""
        readings = self.history.readings
        if len(readings) > 1 and now - readings[-1].time <= STALE_SECONDS:
            return None
        return self.fault or "its counter does not move, as in some virtual machines"

    def enter(self, now: float) -> Occupancy:
        occupancies = self._occupancies
        if occupancies:
            self._share_clock += (now - self._changed) / len(occupancies)
        self._changed = now
        occupancy = Occupancy(now, self._share_clock)
        occupancies.append(occupancy)
        if (count := len(occupancies)) > 1:
            for other in occupancies:
                other.most_jobs = max(other.most_jobs, count)
        return occupancy

    def leave(self, occupancy: Occupancy, now: float, used: tuple[float, float] | None) -> float:
        """The job leaves, having used the device for a span. Returns its mean share of it."""
        self._share_clock += (now - self._changed) / len(self._occupancies)
        self._changed = now
        self._occupancies.remove(occupancy)
        share = 1.0
        if occupancy.most_jobs > 1 and now > occupancy.start:
            share = (self._share_clock - occupancy.share_clock) / (now - occupancy.start)
            share = min(max(share, 1 / occupancy.most_jobs), 1.0)  # against rounding
        if used:
            self._ended.append((*used, share))
        return share

    def charge(
        self, occupancy: Occupancy, share: float, window: Window, notes: list[str], steady: bool
    ) -> Component | None:
        """A window's component of the report, or None if the meter missed most of the window."""
        history, meter = self.history, self.meter
        readings = history.readings
        count = len(readings)  # the sampler may append meanwhile
        start, end, _ = window
        if count < 2 or start < readings[0].time:
            return None
        read_until = min(readings[count - 1].time, end)
        if (silent_seconds := end - read_until) > STALE_SECONDS:
            return None

        seconds = unread_seconds = max(end - start, SHORTEST_SECONDS)
        sharers = occupancy.most_jobs * meter.tenants
        low, high = history.floor_watts * seconds / sharers, history.ceiling_watts * seconds
        watts = min((history.idle_watts + history.short_job_watts) * share, history.ceiling_watts)
        joules = idle = lost_seconds = 0.0
        measured = False
        if start < read_until:
            joules, idle, lost_seconds, head, tail = _read_part(readings, start, read_until)
            if lost_seconds > seconds / 2:
                return None
            unread_seconds = silent_seconds
            if read_until - start >= _OWN_RATE_SECONDS:
                watts = joules / (read_until - start)
            if tail.time > head.time:
                clean = sharers == 1 and not lost_seconds and silent_seconds <= _LATE_SECONDS
                sharp = (head.blur_seconds + tail.blur_seconds) * _MEASURED_BLURS <= seconds
                measured = clean and tail.updates - head.updates >= MEASURED_UPDATES
                measured = measured and (sharp or steady)
                # With n jobs present the share falls by 1 - 1/n, which is at least a half.
                shared_seconds = 2 * (1 - share) * (self._changed - occupancy.start)
                least, most = self._bounds(head, tail, seconds, shared_seconds, measured)
                high = min(high, most + history.ceiling_watts * lost_seconds)
                if meter.tenants == 1:
                    low = max(low, least - history.idle_watts * lost_seconds)
                if steady and clean:
                    watts = _steady_watts(readings, head, tail)
                    self._spent_joules += watts * (read_until - start) - joules
                    joules = watts * (read_until - start)
            if start < meter.missed_at:
                high, measured = high + meter.missed_joules, False

        payment = watts * unread_seconds
        if not steady:
            idle_payment = self._advance_watts * unread_seconds / occupancy.most_jobs
            payment = max(min(payment, self._earned_joules - self._spent_joules), idle_payment)
        self._spent_joules += payment
        if (joules := joules + payment) <= 0:
            return None
        idle = min(idle + history.idle_watts * unread_seconds * share, joules)

        notes += meter.notes
        if unread_seconds > seconds / 2 and not steady:
            notes.append(_TOO_SHORT)
        if occupancy.most_jobs > 1:
            notes.append(_SHARED)
        if lost_seconds:
            notes.append(
                f"{meter.source} dropped {lost_seconds:.2f} s of readings, which count as idle: "
                + self.last_loss
            )
        if silent_seconds > _LATE_SECONDS:
            notes.append(f"{meter.source} has been silent for {silent_seconds:.1f} s")
        low_factor, high_factor = meter.error_factors
        return Component(
            meter.source,
            "measured" if measured else "attributed",
            joules,
            low_joules=min(low, joules) * low_factor,
            high_joules=max(high, joules) * high_factor,
            idle_joules=idle,
            dynamic_joules=joules - idle,
        )

    def _bounds(
        self, head: Reading, tail: Reading, seconds: float, shared_seconds: float, measured: bool
    ) -> tuple[float, float]:
        """From the counter between two readings inside a window, and the most and least outside."""
        inner_joules, inner_seconds = tail.joules - head.joules, tail.time - head.time
        edge_seconds = seconds - inner_seconds
        blur_seconds = head.blur_seconds + tail.blur_seconds
        most_watts = self.history.ceiling_watts
        if measured:
            most_watts = min(most_watts, _EDGE_FACTOR * inner_joules / inner_seconds)
        low = inner_joules + self.history.floor_watts * edge_seconds
        return (
            low - most_watts * (blur_seconds + shared_seconds),
            inner_joules + most_watts * (edge_seconds + blur_seconds),
        )


def _steady_watts(readings: list[Reading], head: Reading, tail: Reading) -> float:
    """A meter that averages still shows the previous load at first, so that part is left out."""
    settled = readings[bisect_left(readings, (min(head.time + 2 * head.blur_seconds, tail.time),))]
    if head.blur_seconds > _OWN_RATE_SECONDS and settled.time < tail.time:
        head = settled
    return (tail.joules - head.joules) / (tail.time - head.time)


def _read_part(
    readings: list[Reading], start: float, end: float
) -> tuple[float, float, float, Reading, Reading]:
    """Between two times: the charge, its idle part, lost seconds, and the outermost readings."""
    first = max(bisect_left(readings, (start,)), 1)
    last = bisect_left(readings, (end,))
    charge_from, idle_from, lost_from = _totals_at(readings[first - 1], readings[first], start)
    charge_to, idle_to, lost_to = _totals_at(readings[last - 1], readings[last], end)
    tail = readings[last - 1] if readings[last].time > end else readings[last]
    return charge_to - charge_from, idle_to - idle_from, lost_to - lost_from, readings[first], tail


def _totals_at(before: Reading, after: Reading, time: float) -> tuple[float, float, float]:
    part = (time - before.time) / (after.time - before.time)
    return (
        before.charge_joules + part * (after.charge_joules - before.charge_joules),
        before.idle_charge_joules + part * (after.idle_charge_joules - before.idle_charge_joules),
        before.lost_seconds + part * (after.lost_seconds - before.lost_seconds),
    )
