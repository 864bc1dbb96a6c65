"""Whether a queued job can still meet its deadline, and what it is told if not."""

from joulewire_protocol.errors import DeadlineError
from joulewire_service.server.queue_entries import Entry
from joulewire_service.server.run_time_estimates import Estimate, RunTimes

_ENOUGH = Estimate(0.0, 0.0)
_TOO_SHORT = "give a longer timeout"
_BUSY = f"the server is busy: try again later, send fewer jobs at once, or {_TOO_SHORT}"
_STARTING = f"the server has none yet: wait until /health/ready answers 200, or {_TOO_SHORT}"


def estimate(entry: Entry, run_times: RunTimes, now: float) -> Estimate:
    ample_seconds = run_times.ample_seconds(now)
    if entry.workload is None or entry.deadline - now >= ample_seconds:
        return _ENOUGH
    unmeasured = Estimate(0.0, min(entry.timeout_seconds / 2, ample_seconds))
    return run_times.estimate(entry.workload, now) or unmeasured


def safe_seconds(entry: Entry, run_times: RunTimes, now: float) -> float:
    """0 for a job that has not been measured."""
    known = entry.workload and run_times.estimate(entry.workload, now)
    return known.safe_seconds if known else 0.0


def hopeless(entry: Entry, expected: Estimate, now: float) -> DeadlineError | None:
    seconds_left = entry.deadline - now
    if seconds_left >= expected.least_seconds:
        return None
    had_time = entry.timeout_seconds >= expected.least_seconds  # until it waited
    return DeadlineError(
        f"the job was not started: it has {seconds_left:.2g} s left before its deadline of "
        f"{entry.timeout_seconds:g} s, and its recent runs took over "
        f"{expected.least_seconds:.2g} s; {_BUSY if had_time else _TOO_SHORT}"
    )


def overdue(entry: Entry, *, has_workers: bool) -> DeadlineError:
    if has_workers and not entry.attempts and entry.deadline <= entry.since:
        cause = f"before it reached the queue; {_TOO_SHORT}"
    elif entry.worker is None:
        cause = f"while it waited for a worker; {_BUSY if has_workers else _STARTING}"
    elif entry.queue_seconds > entry.timeout_seconds / 2:
        cause = f"while it ran, after {entry.queue_seconds:.2g} s in the queue; {_BUSY}"
    else:
        cause = f"while it ran; {_TOO_SHORT}"
    return DeadlineError(f"the job passed its deadline of {entry.timeout_seconds:g} s {cause}")
