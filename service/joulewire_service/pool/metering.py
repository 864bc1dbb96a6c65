"""Takes each of a worker's tasks through its machine's ledger, however the task ends."""

import time
from collections.abc import Sequence

from joulewire_protocol.totals import weakest
from joulewire_service.energy import Ledger
from joulewire_service.messages import tasks
from joulewire_service.messages.results import Result, RunResult, StepDone
from joulewire_service.messages.usage import CPU, Component, Device, Energy, Usage, Window

_EXECUTING = tasks.RunTask, tasks.GroupTask, tasks.BatchTask, tasks.WarmUp, tasks.Repeat


class MeteredTask:
    def __init__(self, ledger: Ledger, accelerator: Device, task: tasks.EngineTask) -> None:
        self._device = CPU
        if isinstance(task, _EXECUTING) and task.executor != "reference":
            self._device = accelerator
        self._ledger, self._task = ledger, task
        self._scope, self._start = ledger.begin(self._device), time.monotonic()

    def close(self, result: Result, usage: Usage | None) -> tuple[Usage, Energy]:
        """A worker that died gave no usage: it is taken to have kept one processor busy."""
        if usage is None:
            now = time.monotonic()
            usage = Usage(self._device, Window(self._start, now, now - self._start))
        if isinstance(result, RunResult):
            return usage, self._ledger.finish(self._scope, usage, result.work.payload_bytes)
        steady = isinstance(self._task, tasks.Repeat) and isinstance(result, StepDone)
        return usage, self._ledger.finish(self._scope, usage, 0, steady=steady)


def total(steps: Sequence[tuple[Usage, Energy]], device: Device) -> tuple[Usage, Energy]:
    """Of the steps of one job, with their compiling and checking counted as part of its run.

    An energy that is unknown for any step is unknown for the job.
    """
    windows, energies = [usage.run for usage, _ in steps], [energy for _, energy in steps]
    on_card = [part for each in energies for part in each.components[:-1]]
    on_host = [part for each in energies for part in (each.components[-1], *(each.overhead or ()))]
    components = [_summed(parts) for parts in (on_card, on_host) if parts]
    whole = _summed(components)
    window = Window(windows[0].start, windows[-1].end, sum(each.cpu_seconds for each in windows))
    return Usage(device if on_card else CPU, window), Energy(
        whole.joules,
        whole.low_joules,
        whole.high_joules,
        method=weakest(each.method for each in energies),
        compile_joules=0.0,
        verify_joules=0.0,
        payload_estimate_nanojoules=0.0,
        components=components,
        notes=[],
    )


def _summed(parts: Sequence[Component]) -> Component:
    """It has the source and the method of its weakest part."""

    def figure(name: str) -> float | None:
        figures = [getattr(part, name) for part in parts]
        return None if None in figures else sum(figures)

    method = weakest(part.method for part in parts)
    source = next(part.source for part in parts if part.method == method)
    names = "joules", "low_joules", "high_joules", "idle_joules", "dynamic_joules"
    return Component(source, method, *map(figure, names))
