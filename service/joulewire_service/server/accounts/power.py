"""The server's power over the last hour, in steps too coarse to tell what a job computes."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

STEP_SECONDS = 5
_STEPS = 3600 // STEP_SECONDS
_LEAST_SECONDS = 2.0  # of the step in progress, before it is shown


class Point(Struct):
    time: int  # of the step's start, in Unix seconds
    metered_watts: float | None
    modelled_watts: float | None


class Draw(NamedTuple):
    """Energy that was spent evenly between two times, on `time.monotonic`."""

    start: float
    end: float
    joules: float


class PowerHistory:
    def __init__(self) -> None:
        self._origin = time.monotonic()
        self._metered: dict[int, float] = {}  # joules by step
        self._modelled: dict[int, float] = {}

    def add(self, draw: Draw, *, metered: bool) -> None:
        steps = self._metered if metered else self._modelled
        self._spread(draw, steps)
        if len(steps) > 2 * _STEPS:
            for step in sorted(steps)[: -_STEPS - 1]:
                del steps[step]

    def points(self, now: float, running: Iterable[Draw], *, modelled: bool) -> list[Point]:
        """`running` stands in for the modelled jobs that have not ended."""
        with_running = self._modelled.copy()
        for draw in running:
            self._spread(draw, with_running)
        modelled = modelled or any(with_running.values())  # there may be no worker just now
        elapsed = now - self._origin
        unix_origin = time.time() - (time.monotonic() - self._origin)
        count, points = int((elapsed - _LEAST_SECONDS) // STEP_SECONDS) + 1, []
        for step in range(max(count - _STEPS, 0), count):
            seconds = min(elapsed - step * STEP_SECONDS, STEP_SECONDS)
            joules = self._metered.get(step)
            points.append(
                Point(
                    round(unix_origin) + step * STEP_SECONDS,
                    None if joules is None else round(joules / seconds, 1),
                    with_running.get(step, 0.0) / seconds if modelled else None,
                )
            )
        return points

    def _spread(self, draw: Draw, steps: dict[int, float]) -> None:
        start, end = ((each - self._origin) / STEP_SECONDS for each in (draw.start, draw.end))
        for step in range(max(int(start), int(end) - _STEPS), int(end) + 1):
            part = (min(end, step + 1) - max(start, step)) / (end - start) if end > start else 1.0
            steps[step] = steps.get(step, 0.0) + part * draw.joules
