"""Runs the calls of a group one after another."""

import time
from collections.abc import Callable

from joulewire_protocol.tensors import Array
from joulewire_service.messages.channel import Done, Submit
from joulewire_service.messages.results import Failure, GroupedCall, GroupResult, RunResult
from joulewire_service.messages.tasks import GroupTask
from joulewire_service.messages.usage import Usage, Window

_LONGEST_SECONDS = 0.02  # after this, the calls that are left go back to the queue


def run_group(
    task: GroupTask,
    submit: Submit,
    body: Array,
    handle: Callable[[Submit, Array], tuple[Done, list[Array]]],
) -> tuple[Done, list[Array]]:
    """For the meters, the runs count as one window without the gaps between them."""
    calls, buffers = [], []
    start, spent_seconds, run_seconds, cpu_seconds = time.monotonic(), 0.0, 0.0, 0.0
    for run, (low, high) in zip(task.runs, task.extents, strict=True):
        alone = Submit(run, submit.seconds_left - spent_seconds, submit.crowded)
        done, own = handle(alone, body[low:high])
        assert isinstance(done.result, RunResult | Failure)
        device, window, compiling, verifying = usage = done.usage
        calls.append(GroupedCall(done.result, usage, len(own)))
        buffers += own
        run_seconds += window.seconds
        cpu_seconds += window.cpu_seconds
        spent_seconds = time.monotonic() - start
        failed = isinstance(done.result, Failure)
        if failed or compiling or verifying or spent_seconds > _LONGEST_SECONDS:
            break
    device = next((call.usage.device for call in calls if call.usage.device.kind != "cpu"), device)
    whole = Usage(
        device, Window(window.end - run_seconds, window.end, cpu_seconds), compiling, verifying
    )
    return Done(GroupResult(calls), whole), buffers
