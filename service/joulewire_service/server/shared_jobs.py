"""Which queued calls go to a worker with the one whose turn it is, as a batch or as a group."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

from joulewire_protocol.errors import BusyError
from joulewire_service.pool.interface import Job, Outcome
from joulewire_service.pool.shared_memory import Buffer
from joulewire_service.server.batching import MAX_BATCH_BYTES, Batch
from joulewire_service.server.deadlines import safe_seconds
from joulewire_service.server.grouping import Group, GroupKey
from joulewire_service.server.queue_entries import Entry
from joulewire_service.server.run_time_estimates import RunTimes


class Share(NamedTuple):
    """One call's part in what a worker did."""

    outcome: Outcome
    fraction: float = 1.0  # of the worker's time
    batch_size: int = 1  # the calls that shared its run
    batch_rows: int = 0  # their rows, if there were several


class SharedJob(NamedTuple):
    entries: Sequence[Entry]
    joined: Batch | Group

    @property
    def job(self) -> Job:
        return self.joined.job

    def deal(self, outcome: Outcome) -> list[Share]:
        """For each call that was tried, from the first."""
        outcomes = self.joined.deal(outcome)
        if isinstance(self.joined, Group):
            return [Share(own, 1 / len(outcomes)) for own in outcomes]
        sizes = [entry.rows.size for entry in self.entries if entry.rows]
        calls, rows = len(sizes), sum(sizes)
        return [Share(own, n / rows, calls, rows) for own, n in zip(outcomes, sizes, strict=True)]


def join_with_others(
    first: Entry,
    queue: Sequence[Entry],
    run_times: RunTimes,
    now: float,
    allocate: Callable[[int], Buffer],
) -> SharedJob | None:
    """None if it goes alone."""
    if first.group:
        entries = _group_of(first, first.group, queue)
    else:
        entries, _ = batch_of(first, queue, run_times, now)
    if len(entries) == 1:
        return None
    try:
        if first.group:
            return SharedJob(entries, Group([each.job for each in entries], allocate))
        return SharedJob(entries, Batch([(e.job, e.rows) for e in entries if e.rows], allocate))
    except BusyError:  # there is no buffer to join their bodies in
        return None


def _group_of(first: Entry, key: GroupKey, queue: Sequence[Entry]) -> list[Entry]:
    alike = (each for each in queue if each.group and each.group.form == key.form)
    others = (each for each in alike if each is not first and not each.answer.done())
    return [first, *islice(others, key.most_calls - 1)]


def batch_of(
    first: Entry, queue: Sequence[Entry], run_times: RunTimes, now: float
) -> tuple[list[Entry], bool]:
    """It and the queued jobs that can share its run, and whether there is no room for more."""
    entries, rows = [first], first.rows
    if rows is None or rows.policy.stopped:
        return entries, True
    free_rows = rows.policy.max_rows - rows.size
    free_bytes = MAX_BATCH_BYTES - len(first.job.body.data)
    runs = 1 if rows.policy.compared == "distinct" else 2  # each call is run singly too
    seconds, deadline, full = runs * safe_seconds(first, run_times, now), first.deadline, False
    for other in queue:
        if other is first or not other.rows or other.rows.form != rows.form:
            continue
        if other.answer.done():
            continue
        size, longer = (
            len(other.job.body.data),
            seconds + runs * safe_seconds(other, run_times, now),
        )
        in_time = now + longer <= min(deadline, other.deadline)
        if in_time and other.rows.size <= free_rows and size <= free_bytes:
            entries.append(other)
            free_rows, free_bytes = free_rows - other.rows.size, free_bytes - size
            seconds, deadline = longer, min(deadline, other.deadline)
        else:
            full = True
    return entries, full or free_rows <= 0
