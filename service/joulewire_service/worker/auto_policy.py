"""How `auto` chooses on a CPU: the reference, xla once that has paid, then the faster of the two.

Noise only lengthens a run, so executors are compared by their shortest ones.
"""

import math
import time
from dataclasses import dataclass

from joulewire_protocol.graph.cost import Cost
from joulewire_protocol.reports import (
    NO_TIME_TO_COMPILE,
    NOT_WORTH_COMPILING,
    REFERENCE_IS_FASTER,
    TIMING_REFERENCE,
)

clock = time.monotonic

_FIRST_RUN_COMPILES = 2  # a run that is expected to cost more goes straight to xla
_WIN = 1.15  # how much faster the reference must be
_RUNS = 3  # of each executor before it can lose: a cold one, and two of which one may be noisy
_TRIAL_XLA_RUNS = 2  # a trial of the reference is given up after as long as these take
_SHORTEST_TRIAL_SECONDS = 0.001
_FIRST_RETRIAL, _RETRIAL_SPACING = 32, 4  # the loser runs again on calls 32, 128, 512 and so on
_MARGIN = 3  # by which an estimate, or a few runs, may be wrong
_LEAST_STEP_SECONDS = 2e-6


class GivenUp(Exception):
    """The reference has run out of the time that the policy gave it."""


@dataclass
class _Runs:
    count: int = 0
    best_seconds: float = math.inf


class AutoPolicy:
    """For one graph, with its types and precision."""

    def __init__(self, cost: Cost, cores: int) -> None:
        self._cost = cost
        # The estimate is for one core. Matrix products, with their many FLOPs a byte, use them all.
        threads = cores if cost.flops > cost.memory_bytes else 1
        self._hoped_seconds = max(
            cost.reference_seconds / (_MARGIN * threads), cost.steps * _LEAST_STEP_SECONDS
        )
        self._reference, self._xla = _Runs(), _Runs()
        self._spent_seconds = 0.0  # on the reference
        self._calls, self._next_retrial = 0, _FIRST_RETRIAL
        self._started, self._stop_at = 0.0, math.inf
        self._limit_seconds = math.inf
        self._reference_failed = False

    def choose(self, seconds_left: float, *, compiled: bool, import_seconds: float) -> str | None:
        """Why the next call is to run on the reference, or None for xla.

        `import_seconds` is what a compile would first wait for. Only a deadline takes it in:
        the server extends a request's for it, but a call of several requests has one for them all.
        """
        self._limit_seconds = math.inf
        if self._reference_failed:
            return None
        if compiled:
            return self._choose_faster(seconds_left)
        if not self._delays_compile(seconds_left, import_seconds):
            return None
        paid = self._spent_seconds >= self._cost.compile_seconds
        return NO_TIME_TO_COMPILE if paid else NOT_WORTH_COMPILING

    def start(self) -> None:
        self._started = clock()
        self._stop_at = self._started + self._limit_seconds

    def checkpoint(self) -> None:
        if clock() > self._stop_at:
            raise GivenUp

    def finish(self, *, on_reference: bool) -> None:
        seconds, runs = clock() - self._started, self._reference if on_reference else self._xla
        runs.count, runs.best_seconds = runs.count + 1, min(runs.best_seconds, seconds)
        if on_reference:
            self._spent_seconds += seconds

    def give_up(self, *, for_good: bool) -> None:
        self._reference.count += 1
        self._spent_seconds, self._reference_failed = math.inf, for_good

    def _delays_compile(self, seconds_left: float, import_seconds: float) -> bool:
        cost, runs = self._cost, self._reference
        compile_seconds = cost.compile_seconds
        spare_seconds = seconds_left - _MARGIN * compile_seconds  # if there is to be a compile
        expected_seconds = runs.best_seconds if cost.exact else math.inf
        if math.isinf(expected_seconds):
            expected_seconds = cost.reference_seconds
        if not runs.count:
            if cost.presumed_reference_seconds > _FIRST_RUN_COMPILES * compile_seconds:
                return False
            if not cost.exact and spare_seconds < compile_seconds:
                return False  # there is no time to find out how long its loops are
        if expected_seconds > seconds_left or math.isinf(self._spent_seconds):
            return False  # a compile that ends too late still serves the next call
        affordable = spare_seconds > expected_seconds + import_seconds
        if self._spent_seconds >= compile_seconds and affordable:
            return False
        if spare_seconds > _MARGIN * expected_seconds:
            self._limit_seconds = min(expected_seconds + compile_seconds, spare_seconds)
        else:
            self._limit_seconds = seconds_left
        return True

    def _choose_faster(self, seconds_left: float) -> str | None:
        reference, xla = self._reference, self._xla
        # Where the work depends on the values, the times of two calls say nothing.
        if not self._cost.exact or xla.count < _RUNS:
            return None
        self._calls += 1
        retrial = self._calls >= self._next_retrial
        limit_seconds = max(_TRIAL_XLA_RUNS * xla.best_seconds, _SHORTEST_TRIAL_SECONDS)
        # One node cannot be interrupted, so a trial may take the reference's whole time.
        whole_seconds = max(limit_seconds, self._cost.reference_seconds) + xla.best_seconds
        affordable = seconds_left > _MARGIN * whole_seconds
        if retrial and affordable:
            self._next_retrial = self._calls * _RETRIAL_SPACING
        if _WIN * reference.best_seconds < xla.best_seconds:
            return None if retrial and affordable else REFERENCE_IS_FASTER
        measured = reference.count > 1 and math.isfinite(reference.best_seconds)
        hoped_seconds = reference.best_seconds / _MARGIN if measured else self._hoped_seconds
        due = retrial or reference.count < _RUNS
        if not (due and affordable and hoped_seconds < xla.best_seconds):
            return None
        self._limit_seconds = limit_seconds
        return TIMING_REFERENCE
