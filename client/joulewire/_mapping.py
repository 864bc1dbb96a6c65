"""Many runs of one program: a bounded number in flight, results in order, and their total."""

import sys
import weakref
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Sequence,
    Sized,
)
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from operator import length_hint
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from joulewire._calls import Calls
from joulewire._http.exchange import waiting_for_room
from joulewire._http.messages import Steps
from joulewire._http.waiting import CancelToken
from joulewire._in_flight import RunsInFlight
from joulewire._invocations import Invocation
from joulewire._program_cache import Runnable
from joulewire._resident import ResidentTensor
from joulewire._results import Result
from joulewire_protocol.errors import RequestError
from joulewire_protocol.options import RunOptions
from joulewire_protocol.reports import Method
from joulewire_protocol.totals import weakest
from joulewire_protocol.units import format_joules

if TYPE_CHECKING:
    from joulewire._http.async_transport import AsyncTransport
    from joulewire._http.transport import Transport

_END = object()
_LEAST_REQUESTS = 4  # in flight
_ITEM_SECONDS = 0.005  # ample for what one item that is read ahead makes the others wait


class Batch:
    """What one `map` is to run, and the totals of the results that it has yielded."""

    def __init__(
        self,
        calls: Calls,
        program: Runnable,
        inputs: Iterable[Any],
        in_flight: int | None,
        progress: bool,
        options: RunOptions,
    ) -> None:
        if in_flight is not None and in_flight < 1:
            raise RequestError(f"in_flight is {in_flight}; it must be 1 or more")
        if isinstance(inputs, AsyncIterable) and not isinstance(inputs, Iterable):
            raise RequestError(
                "map cannot read an async iterator; collect it with [each async for each in inputs]"
                ", or await run for each item"
            )
        self._calls, self._program, self._inputs = calls, program, inputs
        self._in_flight, self._progress, self._options = in_flight, progress, options
        self._may_store = options.keep  # a run that writes a resident argument stores one too
        # Reading further ahead than `in_flight` could starve an iterator that results refill.
        self._reads_ahead = in_flight is None and isinstance(inputs, Sized)
        self.count = 0
        self.joules: float | None = 0.0
        self.low_joules: float | None = 0.0
        self.high_joules: float | None = 0.0
        self.method: Method | None = None

    def __str__(self) -> str:
        if not self.joules:
            return f"{self.count:,} runs, energy {self.method or 'none'}"
        low, high = format_joules(self.low_joules), format_joules(self.high_joules)
        return (
            f"{self.count:,} runs, {format_joules(self.joules)} {self.method} "
            f"(between {low} and {high})"
        )

    def results(self, transport: "Transport") -> Generator[Result, None, None]:
        window = transport.drive(self._window())
        runs = RunsInFlight(
            transport, self._calls.releaser, window, self._max_group_size(window), CancelToken()
        )
        try:
            with self._progress_bar() as advance:
                items = iter(self._inputs)
                room: int | None = 0
                while room is not None:
                    room = transport.drive(waiting_for_room(self._start_next(items, window, runs)))
                    while len(runs) > (room or 0):
                        yield self._count(runs.take_oldest(), advance)
                        runs.check_process()
        finally:
            if self._may_store and len(runs):
                runs.cancel_and_release()
            else:
                runs.cancel()

    async def async_results(self, transport: "AsyncTransport") -> AsyncIterator[Result]:
        import asyncio  # slow to import, and most programs never need it

        transport.check_open()
        window = await transport.drive(self._window())
        threads = min(window, transport.MAX_IN_FLIGHT)
        runs = RunsInFlight(
            transport.blocking,
            self._calls.releaser,
            threads,
            self._max_group_size(window),
            CancelToken(transport.closing),
        )
        try:
            with self._progress_bar() as advance:
                items = iter(self._inputs)
                room: int | None = 0
                while room is not None:
                    room = await transport.drive(
                        waiting_for_room(self._start_next(items, window, runs))
                    )
                    while len(runs) > (room or 0):
                        await _until_done(runs.oldest())
                        yield self._count(runs.take_oldest(), advance)
                        runs.check_process()
        finally:
            if self._may_store and len(runs):
                # Shielded: if this task is cancelled again, the runs must still be stopped.
                loop = asyncio.get_running_loop()
                await asyncio.shield(loop.run_in_executor(None, runs.cancel_and_release))
            else:
                runs.cancel()

    def _window(self) -> Steps[int]:
        """Enough runs to keep every worker busy while the next job travels."""
        return self._in_flight or max(
            2 * len((yield from self._calls.info())["workers"]), _LEAST_REQUESTS
        )

    def _max_group_size(self, window: int) -> int:
        if not self._reads_ahead:
            return window // _LEAST_REQUESTS
        timeout = self._options.timeout
        return int(min(timeout / (window * _ITEM_SECONDS), sys.maxsize)) if timeout else sys.maxsize

    def _start_next(
        self, items: Iterator[Any], window: int, runs: RunsInFlight
    ) -> Steps[int | None]:
        """Start the next item's run. Gives how many may stay in flight, or None after the last.

        A call that changes the caller's arrays or objects runs alone, as others may read them.
        """
        if len(runs) >= window and not length_hint(items, 1):
            return window - 1  # the results in flight may yet lengthen the list
        try:
            if (item := next(items, _END)) is _END:
                return None
            arguments = item if type(item) is tuple else (item,)
            invocation = yield from self._calls.invocation(self._program, arguments, self._options)
            alone = yield from self._calls.changes_caller(invocation, self._options.timeout)
            if not (alone or isinstance(self._inputs, Sequence | np.ndarray)):
                invocation.snapshot()  # a generator may refill the array that it yielded
        except Exception as error:
            runs.start(partial(_failing, error))  # so that it is raised in its turn
            return None
        self._may_store |= alone or invocation.is_segment
        group_size = runs.start(partial(self._run, invocation), alone=alone)
        return 0 if alone else window * (group_size if self._reads_ahead else 1) - 1

    def _run(self, invocation: Invocation, kept: list[ResidentTensor]) -> Steps[Result]:
        return waiting_for_room(self._calls.run(invocation, self._options, None, kept))

    def _count(self, result: Result, advance: Callable[[], None]) -> Result:
        energy = result.report.energy
        self.count += 1
        self.method = weakest([self.method or energy.method, energy.method])
        for name in ("joules", "low_joules", "high_joules"):
            total, more = getattr(self, name), getattr(energy, name)
            setattr(self, name, None if None in (total, more) else total + more)
        advance()
        return result

    @contextmanager
    def _progress_bar(self) -> Iterator[Callable[[], None]]:
        if not self._progress:
            yield lambda: None
            return
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), redirect_stdout=False) as bar:
            total = len(self._inputs) if isinstance(self._inputs, Sized) else None
            task = bar.add_task(str(self), total=total)
            yield lambda: bar.update(task, advance=1, description=str(self))


class _Totals:
    """These cover the results yielded so far. Joules are None if any run's energy is unknown."""

    _batch: Batch

    @property
    def count(self) -> int:
        return self._batch.count

    @property
    def joules(self) -> float | None:
        return self._batch.joules

    @property
    def low_joules(self) -> float | None:
        return self._batch.low_joules

    @property
    def high_joules(self) -> float | None:
        return self._batch.high_joules

    @property
    def method(self) -> Method | None:
        """The weakest of the runs' methods."""
        return self._batch.method

    def __str__(self) -> str:
        return str(self._batch)


class Results(_Totals):
    """Yields `Result`s; has `count`, `joules`, `low_joules`, `high_joules` and `method`."""

    def __init__(self, batch: Batch, transport: "Transport") -> None:
        # The generator does not refer to this object, so dropping it cancels the runs at once.
        self._batch, self._results = batch, batch.results(transport)
        weakref.finalize(self, _close, self._results)  # also at exit, while threads still run

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Result:
        return next(self._results)


class AsyncResults(_Totals):
    """`Results`, for `async for`."""

    def __init__(self, batch: Batch, transport: "AsyncTransport") -> None:
        self._batch, self._transport = batch, transport

    def __aiter__(self) -> AsyncIterator[Result]:
        return self._batch.async_results(self._transport)


def _close(results: Generator[Result, None, None]) -> None:
    with suppress(ValueError):  # at exit, a daemon thread may be inside it
        results.close()


async def _until_done(future: Future[Result]) -> None:
    """Unlike `asyncio.wrap_future`, this leaves the future alone if the task is cancelled."""
    import asyncio

    loop, done = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(done.set)

    future.add_done_callback(wake)
    await done.wait()


def _failing(error: Exception, kept: list[ResidentTensor]) -> Steps[Result]:
    yield from ()
    raise error
