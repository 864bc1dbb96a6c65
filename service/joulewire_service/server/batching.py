"""Joins queued calls into one job, and deals its outputs and its energy out to them."""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import UNSET

from joulewire_protocol.buffers import ALIGNMENT, round_up
from joulewire_protocol.errors import BusyError, UnsupportedError
from joulewire_protocol.reports import PAYLOAD_NANOJOULES_PER_BYTE
from joulewire_service.messages.results import BatchResult, DependentRows, Description, Failure
from joulewire_service.messages.tasks import BatchTask, Compared, RunTask
from joulewire_service.messages.usage import Component, Energy
from joulewire_service.pool.interface import Job, Outcome
from joulewire_service.pool.shared_memory import Buffer

log = logging.getLogger(__name__)
MAX_BATCH_BYTES = 2**25  # of the bodies, which the server copies into one


@dataclass(eq=False)
class BatchPolicy:
    """How one program is batched, and what its batches have shown."""

    name: str
    max_rows: int
    delay_seconds: float = 0.0
    compared: Compared = "none"
    batches: int = 0
    stopped: str | None = None  # why it is no longer batched


class Rows(NamedTuple):
    """What a call brings to a batch."""

    policy: BatchPolicy
    form: Hashable  # equal for the calls that can share a run
    size: int


def why_unbatchable(description: Description) -> str | None:
    for role, ports in (("input", description.inputs), ("output", description.outputs)):
        for index, port in enumerate(ports):
            if port.shape is not None and (not port.shape or isinstance(port.shape[0], int)):
                name = f"{port.name!r:.80}" if port.name else index
                fault = f"is fixed at {port.shape[0]}" if port.shape else "is missing"
                return f"axis 0 of {role} {name} {fault}"
    return None if description.inputs else "it has no inputs"


class Batch:
    def __init__(
        self, calls: Sequence[tuple[Job, Rows]], allocate: Callable[[int], Buffer]
    ) -> None:
        self._calls, self._policy = calls, calls[0][1].policy
        body, extents = joined_bodies([job for job, _ in calls], allocate)
        runs = tuple(job.task for job, _ in calls if isinstance(job.task, RunTask))
        self._policy.batches += 1
        # One batch may agree by luck, so the 2nd, 4th, 8th and so on are compared as well.
        compared = "none" if self._policy.batches.bit_count() == 1 else self._policy.compared
        task = BatchTask(runs[0].request_id, runs, extents, self._policy.max_rows, compared)
        self.job = calls[0][0]._replace(task=task, body=body, reserve=unreserved)

    def deal(self, outcome: Outcome) -> list[Outcome]:
        """An outcome for each call. One that is a failure is to be run singly."""
        result, buffers, usage, energy = outcome
        if isinstance(result, DependentRows):
            self._stop(result.reason)
            result = Failure.of(UnsupportedError(result.reason))
        total = sum(rows.size for _, rows in self._calls)
        shares = [energy and _share(energy, rows.size, total) for _, rows in self._calls]
        if not isinstance(result, BatchResult):
            return [Outcome(result, [], usage, share) for share in shares]
        if self._policy.compared != "distinct" and result.compared != "none":
            self._policy.compared = result.compared
        dealt, remaining = [], iter(buffers)
        for (job, _), run, count, share in zip(
            self._calls, result.runs, result.buffer_counts, shares, strict=True
        ):
            own = [next(remaining) for _ in range(count)]
            if share:
                share.payload_estimate_nanojoules = (
                    PAYLOAD_NANOJOULES_PER_BYTE * run.work.payload_bytes
                )
            try:
                if self._policy.stopped:  # by another worker's batch, while this one ran
                    raise UnsupportedError(self._policy.stopped)
                job.reserve(sum(len(buffer.data) for buffer in own))
                dealt.append(Outcome(run, own, usage, share))
            except (BusyError, UnsupportedError) as refusal:
                dealt.append(Outcome(Failure.of(refusal), [], usage, share))
        return dealt

    def _stop(self, reason: str) -> None:
        if not self._policy.stopped:
            self._policy.stopped = (
                f"this program is no longer batched, since its rows are not independent: {reason}. "
                "Dynamic quantisation, random operators and reductions along axis 0 do that; "
                "leave max_batch_size out"
            )
            log.warning("%s: %s", self._policy.name, self._policy.stopped)


def unreserved(size: int) -> None:
    """Each call counts its own reply, once the job is dealt out."""


def joined_bodies(
    jobs: Sequence[Job], allocate: Callable[[int], Buffer]
) -> tuple[Buffer, tuple[tuple[int, int], ...]]:
    """One buffer with all of their bodies, and where each begins and ends."""
    extents, end = [], 0
    for job in jobs:
        extents.append((start := round_up(end, ALIGNMENT), end := start + len(job.body.data)))
    body = allocate(end)
    for job, (start, end) in zip(jobs, extents, strict=True):
        body.data[start:end] = job.body.data
    return body, tuple(extents)


def _share(energy: Energy, rows: int, total: int) -> Energy:
    share = scaled(energy, rows / total)
    share.notes.append(f"this call's share of a batch: {rows} of its {total} rows")
    return share


def scaled(energy: Energy, part: float) -> Energy:
    """A part of what was measured is only attributed."""
    whole = Component("", energy.method, energy.joules, energy.low_joules, energy.high_joules)
    whole, *components = [_scaled(each, part) for each in (whole, *energy.components)]
    return Energy(
        whole.joules,
        whole.low_joules,
        whole.high_joules,
        whole.method,
        energy.compile_joules * part,
        energy.verify_joules * part,
        energy.payload_estimate_nanojoules * part,
        components,
        energy.notes.copy(),
        [_scaled(each, part) for each in energy.overhead] if energy.overhead else UNSET,
    )


def _scaled(each: Component, part: float) -> Component:
    return Component(
        each.source,
        "attributed" if each.method == "measured" else each.method,
        each.joules and each.joules * part,
        each.low_joules and each.low_joules * part,
        each.high_joules and each.high_joules * part,
        each.idle_joules and each.idle_joules * part,
        each.dynamic_joules and each.dynamic_joules * part,
    )
