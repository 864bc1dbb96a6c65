"""Takes a worker through the steps of a profile. It runs wherever the worker's ledger is."""

import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias

from msgspec import Struct

from joulewire_protocol.options import ExecutorName, Precision
from joulewire_protocol.profiles import Profile
from joulewire_service.energy import Ledger
from joulewire_service.messages import tasks
from joulewire_service.messages.results import ProfileBegun, Result, Trial
from joulewire_service.messages.usage import Energy, Usage
from joulewire_service.profiling import benchmark

# Runs one step on the worker. Raises its failure.
Step: TypeAlias = Callable[[tasks.ProfileStep], Awaitable[tuple[Result, Usage, Energy]]]
_ALWAYS: tuple[ExecutorName, ...] = "xla", "reference"
_FLOAT64_PART = 0.6  # of the time limit


class Progress(Struct, frozen=True):
    done: int  # candidates
    total: int
    step: str


async def run_profile(
    task: tasks.ProfileTask,
    ledger: Ledger,
    step: Step,
    precisions: Sequence[Precision],
    on_progress: Callable[[Progress], None],
) -> Profile:
    on_progress(Progress(0, len(_candidates(_ALWAYS, precisions)), "running the float64 reference"))
    start, limit_seconds = time.monotonic(), task.time_limit_seconds * _FLOAT64_PART
    options = task.numbered_sources, task.offers_onnxruntime
    begun, _, _ = await step(
        tasks.BeginProfile(task.request_id, task.program, task.codec, limit_seconds, *options)
    )
    assert isinstance(begun, ProfileBegun)
    notes = begun.notes
    if same := [each for each in precisions if each in begun.as_native]:
        notes += (f"the same work as native, so given no rows of their own: {', '.join(same)}",)
    profile = await benchmark.profile(
        ledger,
        _candidates(begun.executors, [each for each in precisions if each not in same]),
        _Runner(task.request_id, step),
        tolerance=task.tolerance,
        time_limit_seconds=task.time_limit_seconds,
        on_progress=lambda *progress: on_progress(Progress(*progress)),
        spent_seconds=time.monotonic() - start,
    )
    return profile.model_copy(update={"notes": (*notes, *profile.notes)})


def _candidates(
    executors: Sequence[ExecutorName], precisions: Sequence[Precision]
) -> list[tuple[ExecutorName, Precision]]:
    offered: dict[ExecutorName, Sequence[Precision]] = {
        "onnxruntime": ["native"],
        "xla": precisions,
        "reference": [each for each in precisions if each != "tf32"],
    }
    return [(executor, precision) for executor in executors for precision in offered[executor]]


class _Runner:
    def __init__(self, request_id: str, step: Step) -> None:
        self._request_id, self._step = request_id, step

    async def warm_up(
        self, executor: ExecutorName, precision: Precision, limit_seconds: float
    ) -> Trial:
        step = tasks.WarmUp(self._request_id, executor, precision, limit_seconds)
        trial, _, _ = await self._step(step)
        assert isinstance(trial, Trial)
        return trial

    async def repeat(
        self, executor: ExecutorName, precision: Precision, count: int
    ) -> tuple[Usage, Energy]:
        step = tasks.Repeat(self._request_id, executor, precision, count)
        _, usage, energy = await self._step(step)
        return usage, energy
