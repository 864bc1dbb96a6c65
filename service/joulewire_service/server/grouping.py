"""Sends a user's small calls to a worker in one message. Unlike a batch, each runs on its own."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from msgspec import UNSET

from joulewire_protocol.errors import BusyError
from joulewire_protocol.reports import PAYLOAD_NANOJOULES_PER_BYTE
from joulewire_service.messages.results import Failure, GroupResult, RunResult
from joulewire_service.messages.tasks import GroupTask, RunTask
from joulewire_service.messages.usage import Energy
from joulewire_service.pool.interface import Job, Outcome
from joulewire_service.pool.shared_memory import Buffer
from joulewire_service.server.batching import joined_bodies, scaled, unreserved

MAX_CALLS = 64
_MAX_BODY_BYTES = 2**19  # of them all; nginx takes twice this by default
_WORK_SECONDS = 0.005  # a group holds its worker for about this long
_CALL_SECONDS = 50e-6  # what a worker spends on a call besides running it


class GroupKey(NamedTuple):
    form: Hashable  # equal for the calls that can go together
    most_calls: int


def most_calls(run_seconds: float, body_bytes: int) -> int:
    by_time = int(_WORK_SECONDS / (run_seconds + _CALL_SECONDS))
    return min(by_time, _MAX_BODY_BYTES // (body_bytes + 1), MAX_CALLS)


class Group:
    def __init__(self, jobs: Sequence[Job], allocate: Callable[[int], Buffer]) -> None:
        self._jobs = jobs
        body, extents = joined_bodies(jobs, allocate)
        runs = tuple(job.task for job in jobs if isinstance(job.task, RunTask))
        task = GroupTask(runs[0].request_id, runs, extents)
        self.job = jobs[0]._replace(task=task, body=body, reserve=unreserved)

    def deal(self, outcome: Outcome) -> list[Outcome]:
        """An outcome for each call that was tried. The worker may have left the last ones."""
        result, buffers, usage, energy = outcome
        if not isinstance(result, GroupResult):
            part = energy and scaled(energy, 1 / len(self._jobs))
            return [Outcome(result, [], usage, part)] * len(self._jobs)
        assert usage is not None
        assert energy is not None
        dealt: list[Outcome] = []
        end, count = 0, len(result.calls)
        for job, (own, used, buffer_count) in zip(self._jobs, result.calls, strict=False):
            share = scaled(
                energy, used.run.seconds / usage.run.seconds if usage.run.seconds else 1 / count
            )
            # Only the last call can have compiled or been checked.
            _take_overhead(share, energy if len(dealt) == count - 1 else None)
            reply = buffers[end : (end := end + buffer_count)]
            if isinstance(own, RunResult):
                share.payload_estimate_nanojoules = (
                    PAYLOAD_NANOJOULES_PER_BYTE * own.work.payload_bytes
                )
            try:
                job.reserve(sum(len(buffer.data) for buffer in reply))
            except BusyError as refusal:
                own, reply = Failure.of(refusal), []
            dealt.append(Outcome(own, reply, used, share))
        return dealt


def _take_overhead(share: Energy, whole: Energy | None) -> None:
    share.compile_joules = whole.compile_joules if whole else 0.0
    share.verify_joules = whole.verify_joules if whole else 0.0
    share.overhead = whole.overhead if whole else UNSET
