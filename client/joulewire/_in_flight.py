"""The runs that a `map` has started and not yet yielded, and the threads that send them."""

import os
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from queue import SimpleQueue
from typing import TYPE_CHECKING

from joulewire._http import grouping
from joulewire._http.messages import Reply, Request, Steps
from joulewire._http.waiting import CancelToken
from joulewire._releasing import Releaser
from joulewire._resident import ResidentTensor
from joulewire._results import Result
from joulewire._scopes import add_to_scope
from joulewire_protocol.errors import ConnectError, RequestError, VerificationError

if TYPE_CHECKING:
    from joulewire._http.transport import Transport

_SETTLE_SECONDS = 15.0  # how long cancelled runs get to end, before their tensors are released
_MAX_FORMS = 1024


@dataclass(slots=True)
class _Run:
    steps: Steps[Result]
    future: Future[Result]
    kept: list[ResidentTensor]  # its results that stay on the server
    request: Request | None = None  # its first step, if that has been taken
    form: Hashable = None


class RunsInFlight:
    """Its threads are daemons, unlike a `ThreadPoolExecutor`'s, so that a program that is
    interrupted between two results exits without waiting for its jobs.
    """

    def __init__(
        self,
        transport: "Transport",
        releaser: Releaser,
        max_threads: int,
        max_group_size: int,
        cancel: CancelToken,
    ) -> None:
        self._releaser = releaser
        self._transport, self._max_threads, self._cancel = transport, max_threads, cancel
        self._pending: deque[_Run] = deque()
        self._unstarted: SimpleQueue[list[_Run] | None] = SimpleQueue()
        self._max_group_size = max_group_size
        self._group_sizes: dict[Hashable, int] = {}  # by form, as the server has advised
        self._gathered: dict[Hashable, list[_Run]] = {}  # the groups that are not yet full
        self._held: _Run | None = None
        self._thread_count = 0
        self._pid = os.getpid()

    def __len__(self) -> int:
        return len(self._pending)

    def check_process(self) -> None:
        if os.getpid() != self._pid:
            raise RequestError("this map was started before a fork; start another in this process")

    def start(
        self, make_steps: Callable[[list[ResidentTensor]], Steps[Result]], *, alone: bool = False
    ) -> int:
        """Gives how many runs like it go in one request.

        `make_steps` takes the list in which the run notes the tensors that it keeps.
        A run that goes `alone` is sent only once all earlier ones have been taken.
        """
        kept: list[ResidentTensor] = []
        self._pending.append(run := _Run(make_steps(kept), Future(), kept))
        if alone:
            self._held = run
        elif self._max_group_size > 1:
            return self._gather(run)
        else:
            self._dispatch([run])
        return 1

    def oldest(self) -> Future[Result]:
        oldest = self._pending[0]
        if oldest is self._held:
            self._dispatch_held()
        elif (group := self._gathered.get(oldest.form)) and group[0] is oldest:
            self._dispatch_gathered()
        return oldest.future

    def take_oldest(self) -> Result:
        """Wait for the oldest run. Its tensors then belong to the caller."""
        future = self.oldest()
        error = future.exception()
        if error is None or isinstance(error, VerificationError):  # which carries the result
            add_to_scope(self._releaser, self._pending.popleft().kept)
        return future.result()

    def cancel(self) -> None:
        """Close the connections of the runs that are left, which ends their jobs."""
        self._cancel.cancelled = True
        self._dispatch_held()  # it fails at once, which undoes what tracing it changed
        self._dispatch_gathered()
        for _ in range(self._thread_count):
            self._unstarted.put(None)

    def cancel_and_release(self) -> None:
        """`cancel`, and delete the resident tensors of the runs that were never taken.

        A run that is cut short releases its own, so this waits for each to end.
        """
        if os.getpid() != self._pid:
            return
        self.cancel()
        try:
            wait([run.future for run in self._pending], _SETTLE_SECONDS)
        finally:
            self._releaser.release([each.id for run in self._pending for each in run.kept])
        self._releaser.wait()

    def _dispatch_held(self) -> None:
        held, self._held = self._held, None
        if held:
            self._dispatch([held])

    def _dispatch_gathered(self) -> None:
        gathered, self._gathered = self._gathered, {}
        for runs in gathered.values():
            self._dispatch(runs)

    def _gather(self, run: _Run) -> int:
        try:
            request = next(run.steps)
        except Exception as error:
            run.future.set_exception(error)
            return 1
        assert isinstance(request, Request)
        run.request, run.form = request, grouping.form_of(request)
        size = min(self._group_sizes.get(run.form, 1), self._max_group_size)
        self._gathered.setdefault(run.form, []).append(run)
        if len(self._gathered[run.form]) >= size:
            self._dispatch(self._gathered.pop(run.form))
        return size

    def _dispatch(self, runs: list[_Run]) -> None:
        self._unstarted.put(runs)
        if self._thread_count < min(len(self._pending), self._max_threads):
            self._thread_count += 1
            threading.Thread(target=self._work, name="joulewire-map", daemon=True).start()

    def _work(self) -> None:
        while runs := self._unstarted.get():
            self._complete(runs)
            del runs  # an idle thread must not hold on to a result

    def _complete(self, runs: list[_Run]) -> None:
        try:
            for run, reply in zip(runs, self._first_replies(runs), strict=True):
                try:
                    run.future.set_result(self._transport.drive(run.steps, self._cancel, reply))
                except BaseException as error:
                    run.future.set_exception(error)
        except BaseException as error:
            for run in runs:
                if not run.future.done():
                    run.steps.close()
                    run.future.set_exception(error)

    def _first_replies(self, runs: list[_Run]) -> Iterator[Reply | ConnectError | None]:
        """None for a run that has not begun."""
        requests, form = [run.request for run in runs if run.request], runs[0].form
        if not requests:
            yield None
            return
        if form is not None:
            reply = self._transport.send(grouping.joined(requests), self._cancel)
            assert isinstance(reply, Reply)
            if len(runs) == 1:
                if len(self._group_sizes) >= _MAX_FORMS:
                    self._group_sizes.clear()
                self._group_sizes[form] = grouping.most_calls(reply)
                yield reply
                return
            if reply.status == 200:
                yield from grouping.split(reply)
                return
        for request in requests:  # each of a refused group meets the refusal alone
            yield self._transport.send(request, self._cancel)
