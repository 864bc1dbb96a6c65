"""The method of a profile: how long to repeat each candidate, and how to rank the results."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import median, stdev
from typing import NamedTuple, Protocol

from joulewire_protocol.errors import (
    DeadlineError,
    DeviceLostError,
    JoulewireError,
    WorkerLostError,
)
from joulewire_protocol.options import ExecutorName, Precision
from joulewire_protocol.profiles import Failure, Profile, Row
from joulewire_protocol.totals import weakest
from joulewire_service.energy import Ledger
from joulewire_service.messages.results import Trial
from joulewire_service.messages.usage import Device, Energy, Usage

# Long enough to hold ten whole updates of a counter that moves every 100 ms.
_METERED_SECONDS = 1.5
_MODELLED_SECONDS = 0.1
_METERED_BATCHES = 3
_MODELLED_BATCHES = 5
# Student's t for a 95% interval, by the number of batches.
_STUDENT_T = {2: 12.71, 3: 4.30, 4: 3.18, 5: 2.78}
_PILOT_SECONDS = 0.02
_IDLE_SECONDS = 1.3
_SHORTEST_CALL_SECONDS = 1e-6
# The rest of the time limit is kept for calls that turn out slower than the ones before.
_PLANNED_PART = 0.9
# Rows closer than this, or than their spreads, are not told apart.
_LEAST_DIFFERENCE = 0.05
MORE_TIME = "raise the server's --profile-seconds, or the timeout"


class Runner(Protocol):
    """One program and its inputs, on a worker that does nothing else meanwhile."""

    async def warm_up(
        self, executor: ExecutorName, precision: Precision, limit_seconds: float
    ) -> Trial:
        """Compile and run the program, or raise a `JoulewireError`."""

    async def repeat(
        self, executor: ExecutorName, precision: Precision, count: int
    ) -> tuple[Usage, Energy]:
        """Make `count` calls back to back, as one `run` window of steady power."""


class _Batch(NamedTuple):
    calls: int
    seconds: float
    energy: Energy


@dataclass
class _Candidate:
    executor: ExecutorName
    precision: Precision
    trial: Trial
    call_seconds: float
    batch_seconds: float
    wanted_batches: int
    batches: list[_Batch] = field(default_factory=list)

    @property
    def calls(self) -> int:
        """Of its next batch."""
        return max(math.ceil(self.batch_seconds / self.call_seconds), 1)


async def profile(
    ledger: Ledger,
    candidates: Sequence[tuple[ExecutorName, Precision]],
    runner: Runner,
    *,
    tolerance: float | None,
    time_limit_seconds: float,
    on_progress: Callable[[int, int, str], None],
    spent_seconds: float = 0.0,
    clock: Callable[[], float] = time.monotonic,
    sleep: Callable[[float], Awaitable[None]] = asyncio.sleep,
) -> Profile:
    """Give each candidate one batch, then the next, so that a drift in the machine touches all.

    `on_progress` gets the work done in candidates' worth, their total, and what is happening now.
    """
    bench = _Bench(ledger, runner, clock, sleep, time_limit_seconds, spent_seconds)
    running: dict[tuple[ExecutorName, Precision], _Candidate] = {}
    failures: list[Failure] = []
    total = len(candidates)

    def tell(step: str) -> None:
        done = sum(len(each.batches) / each.wanted_batches for each in running.values())
        on_progress(len(failures) + int(done), total, step)

    @contextmanager
    def failing_alone(executor: ExecutorName, precision: Precision) -> Iterator[None]:
        try:
            yield
        except (DeviceLostError, WorkerLostError):
            raise
        except JoulewireError as error:
            running.pop((executor, precision), None)
            failures.append(
                Failure(executor=executor, precision=precision, code=error.code, reason=str(error))
            )

    # A first batch follows its warm-up at once, so that a slow warm-up costs no earlier row.
    for place, (executor, precision) in enumerate(candidates):
        with failing_alone(executor, precision):
            tell(f"warming up {executor} {precision}")
            trial = await bench.warm_up(executor, precision)
            if bench.lacks_idle_power(trial.device):
                tell("reading idle power")
                await bench.read_idle_power(trial.device)
            tell(f"repeating {executor} {precision}")
            candidate = await bench.plan(executor, precision, trial, total - place)
            running[executor, precision] = candidate
            await bench.run_batch(candidate)
    while due := [each for each in running.values() if bench.is_due(each)]:
        for candidate in filter(bench.is_due, due):  # each batch leaves less time for the next
            with failing_alone(candidate.executor, candidate.precision):
                tell(f"repeating {candidate.executor} {candidate.precision}")
                await bench.run_batch(candidate)
    rows = [_summarise(each) for each in running.values()]
    on_progress(total, total, "done")
    best, notes = _rank(rows, tolerance)
    return Profile(
        rows=tuple(rows),
        best=best,
        tolerance=tolerance,
        idle_watts=bench.idle_watts,
        failures=tuple(failures),
        notes=tuple(dict.fromkeys(notes + bench.notes)),
    )


class _Bench:
    def __init__(
        self,
        ledger: Ledger,
        runner: Runner,
        clock: Callable[[], float],
        sleep: Callable[[float], Awaitable[None]],
        time_limit_seconds: float,
        spent_seconds: float,
    ) -> None:
        self.idle_watts: dict[str, float] = {}
        self.notes: list[str] = []
        self._ledger = ledger
        self._runner = runner
        self._clock = clock
        self._sleep = sleep
        self._limit = f"the time limit of {time_limit_seconds:g} s"
        self._deadline = clock() + time_limit_seconds * _PLANNED_PART - spent_seconds

    async def warm_up(self, executor: ExecutorName, precision: Precision) -> Trial:
        self._require(0.0)
        return await self._runner.warm_up(executor, precision, self._seconds_left() / 2)

    def lacks_idle_power(self, device: Device) -> bool:
        return not self._ledger.idle_watts(device).keys() <= self.idle_watts.keys()

    async def read_idle_power(self, device: Device) -> None:
        await self._sleep(max(min(_IDLE_SECONDS, self._seconds_left() / 10), 0.0))
        self.idle_watts |= self._ledger.idle_watts(device)

    async def plan(
        self, executor: ExecutorName, precision: Precision, trial: Trial, candidates_left: int
    ) -> _Candidate:
        call_seconds = max(trial.seconds, _SHORTEST_CALL_SECONDS)
        self._require(call_seconds)
        if call_seconds < _PILOT_SECONDS / 2:
            # One short call says little about the pace of many.
            pilot = await self._repeat(executor, precision, int(_PILOT_SECONDS / call_seconds))
            call_seconds = max(pilot.seconds / pilot.calls, _SHORTEST_CALL_SECONDS)

        metered = bool(self._ledger.idle_watts(trial.device))
        wanted_seconds = _METERED_SECONDS if metered else _MODELLED_SECONDS
        budget_seconds = self._seconds_left() / candidates_left
        # Short of time, give up batches before their length, which is what the counter needs.
        batch_seconds = min(wanted_seconds, budget_seconds)
        if metered and batch_seconds < wanted_seconds:
            self.notes.append(f"{self._limit} cut batches short; {MORE_TIME}")
        batches = _METERED_BATCHES if metered else _MODELLED_BATCHES
        return _Candidate(executor, precision, trial, call_seconds, batch_seconds, batches)

    def is_due(self, candidate: _Candidate) -> bool:
        fits = candidate.calls * candidate.call_seconds <= self._seconds_left()
        return fits and len(candidate.batches) < candidate.wanted_batches

    async def run_batch(self, candidate: _Candidate) -> None:
        batch = await self._repeat(candidate.executor, candidate.precision, candidate.calls)
        candidate.batches.append(batch)
        candidate.call_seconds = max(batch.seconds / batch.calls, _SHORTEST_CALL_SECONDS)
        self.notes += batch.energy.notes

    async def _repeat(self, executor: ExecutorName, precision: Precision, calls: int) -> _Batch:
        usage, energy = await self._runner.repeat(executor, precision, calls)
        return _Batch(calls, usage.run.seconds, energy)

    def _seconds_left(self) -> float:
        return self._deadline - self._clock()

    def _require(self, seconds: float) -> None:
        if seconds >= self._seconds_left():
            raise DeadlineError(f"it did not fit in {self._limit}; {MORE_TIME}")


def _summarise(candidate: _Candidate) -> Row:
    trial, batches = candidate.trial, candidate.batches

    def per_call(name: str) -> list[float]:
        totals = [(getattr(batch.energy, name), batch.calls) for batch in batches]
        return [] if any(j is None for j, _ in totals) else [j / calls for j, calls in totals]

    figures = per_call("joules")
    joules = median(figures) if figures else None
    return Row(
        executor=candidate.executor,
        precision=candidate.precision,
        device=trial.device.name,
        calls=sum(batch.calls for batch in batches),
        seconds=median(batch.seconds / batch.calls for batch in batches),
        joules=joules,
        spread_joules=_spread(figures) if len(figures) > 1 else None,
        low_joules=min(per_call("low_joules"), default=None),
        high_joules=max(per_call("high_joules"), default=None),
        gflop_per_joule=trial.flops / joules / 1e9 if joules and trial.flops is not None else None,
        method=weakest(batch.energy.method for batch in batches),
        error=float(trial.error),
    )


def _spread(figures: Sequence[float]) -> float:
    """A 95% interval about the median, widened if need be to hold every batch."""
    middle, count = median(figures), len(figures)
    interval = _STUDENT_T[count] * stdev(figures) / math.sqrt(count)
    return max(interval, *(abs(each - middle) for each in figures))


def _rank(rows: Sequence[Row], tolerance: float | None) -> tuple[Row | None, list[str]]:
    limit = math.inf if tolerance is None else tolerance
    accurate = [row for row in rows if math.isfinite(row.error) and row.error <= limit]
    notes = []
    if rows and not accurate:
        within = "that is finite" if tolerance is None else f"within {tolerance:g}"
        notes.append(f"no row has an error {within}")
    if unknown := [row.name for row in accurate if row.joules is None]:
        notes.append(f"left out of the ranking, for want of an energy figure: {', '.join(unknown)}")
    ranked = [(row.joules, row) for row in accurate if row.joules is not None]
    if not ranked:
        return None, notes

    joules, best = min(ranked, key=lambda entry: entry[0])
    if tolerance is None:
        notes.append(
            f"no tolerance was given, so best is the cheapest; its error is {best.error:.2g}"
        )
    close = [
        row.name
        for other, row in ranked
        if row is not best
        and other - joules <= max(_doubt(best) + _doubt(row), joules * _LEAST_DIFFERENCE)
    ]
    if close:
        notes.append(f"too close to {best.name} to tell apart: {', '.join(close)}")
    if any(row.method == "modelled" for _, row in ranked):
        notes.append(
            "the ranking rests on the model, which sees time but not how hard a chip works"
        )
    return best, notes


def _doubt(row: Row) -> float:
    """How far a repeat of the row might land from it: its spread or, failing that, its bounds."""
    if row.spread_joules is not None:
        return row.spread_joules
    return ((row.high_joules or 0.0) - (row.low_joules or 0.0)) / 2
