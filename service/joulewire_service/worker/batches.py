"""Several calls of one program as one run: their rows are joined, and the outputs dealt out."""

import time
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from msgspec.structs import replace

from joulewire_protocol.buffers import PrivatePool
from joulewire_protocol.comparison import compare
from joulewire_protocol.comparison.tolerance import DEFAULT_RTOL, scale_of
from joulewire_protocol.options import ExecutorName
from joulewire_protocol.tensors import Array, TensorType
from joulewire_service.messages.channel import Done
from joulewire_service.messages.config import Config
from joulewire_service.messages.results import BatchResult, DependentRows, RunResult, Work
from joulewire_service.messages.tasks import ArraysReply, BatchTask, Compared, KeepReply, RunTask
from joulewire_service.messages.usage import Stopwatch
from joulewire_service.worker import replies
from joulewire_service.worker.input_binding import arrays_of, gather_inputs
from joulewire_service.worker.object_cache import ObjectCache, new_tensors
from joulewire_service.worker.process_interface import Host
from joulewire_service.worker.programs import Program
from joulewire_service.worker.run_pipeline import Runner

_LARGE = 64  # an output's large values, as a multiple of its typical ones; beyond are outliers


class BatchRunner:
    def __init__(
        self, runner: Runner, objects: ObjectCache, pool: PrivatePool, config: Config, host: Host
    ) -> None:
        self._runner, self._objects, self._pool = runner, objects, pool
        self._config, self._host = config, host

    def run(
        self, task: BatchTask, body: Array, seconds_left: float, crowded: bool
    ) -> tuple[Done, list[Array]]:
        """Any call's error fails the whole batch, which the server then runs singly."""
        deadline, lead = time.monotonic() + seconds_left, replace(task.runs[0], reply=ArraysReply())
        parts = [body[start:end] for start, end in task.extents]
        messages = list(map(self._runner.decode, task.runs, parts))
        preparing = Stopwatch()
        assert lead.program is not None
        program = self._objects.program(lead.program)
        calls = [arrays_of(gather_inputs(program, each, self._objects)) for each in messages]
        bounds = [0, *accumulate(len(inputs[0]) for inputs in calls)]
        rows = bounds[-1]
        if not self._runner.takes_any_shape(lead, program, calls[0]):
            rows = min(1 << (rows - 1).bit_length(), task.max_rows)  # each size is compiled
        joined = [_joined(column, rows) for column in zip(*calls, strict=True)]
        whole, usage, outputs = self._runner.compute(
            lead, program, joined, preparing, deadline, crowded
        )
        for index, output in enumerate(outputs):
            if output.shape[:1] != (rows,):
                reason = f"for {rows} rows, output {index} was {TensorType.of(output)}"
                return Done(DependentRows(reason), usage), []
        dealt = [[output[start:end] for output in outputs] for start, end in pairwise(bounds)]

        compared = task.compared
        if compared != "distinct":
            kind: Compared = "equal" if _are_alike(calls, joined) else "distinct"
            if kind != compared:
                checking = Stopwatch()
                mismatch = self._mismatch(
                    lead, whole.executor, program, calls, dealt, deadline, crowded
                )
                checked = checking.stop()
                usage = usage._replace(verify=checked.joined(usage.verify))
                if mismatch:
                    return Done(DependentRows(mismatch), usage), []
                whole = replace(whole, one_off_seconds=whole.one_off_seconds + checked.seconds)
                compared = kind

        results: list[RunResult] = []
        buffers: list[list[Array]] = []
        for run, message, own in zip(task.runs, messages, dealt, strict=True):
            result, packed = self._reply(run, whole, own, rows, message.payload_bytes)
            results.append(result if not results else replace(result, check_results=()))
            buffers.append(packed)
        found = BatchResult(tuple(results), tuple(map(len, buffers)), compared)
        return Done(found, usage), [buffer for each in buffers for buffer in each]

    def _mismatch(
        self,
        task: RunTask,
        executor: ExecutorName,
        program: Program,
        calls: Sequence[Sequence[Array]],
        dealt: Sequence[Sequence[Array]],
        deadline: float,
        crowded: bool,
    ) -> str | None:
        """On the batch's `executor`, since another one rounds differently."""
        if executor == "reference":
            task = replace(task, executor=executor)
        task = replace(task, compiles_at_once=True)
        for inputs, batched in zip(calls, dealt, strict=True):
            _, _, alone = self._runner.compute(
                task, program, inputs, Stopwatch(), deadline, crowded
            )
            for index, (actual, expected) in enumerate(zip(batched, alone, strict=True)):
                if not _agree(actual, expected):  # the values are a caller's, and so not quoted
                    return f"output {index} of a call in a batch differed from that call's alone"
        return None

    def _reply(
        self, task: RunTask, whole: RunResult, outputs: list[Array], rows: int, payload_bytes: int
    ) -> tuple[RunResult, list[Array]]:
        packed = replies.pack_copies(task.reply, outputs, self._host, self._pool, self._config)
        own_rows = len(outputs[0]) if outputs else 0
        flops, memory_bytes = (
            each and each * own_rows // rows for each in (whole.work.flops, whole.work.memory_bytes)
        )
        keep = isinstance(task.reply, KeepReply)
        result = replace(
            whole,
            work=Work(flops, memory_bytes, payload_bytes + packed.payload_bytes),
            slots=packed.slots,
            kept=new_tensors(map(TensorType.of, outputs)) if keep else (),
        )
        return result, packed.buffers


def _joined(parts: Sequence[Array], rows: int) -> Array:
    """Padded with the first row, which is as valid an input as any."""
    padding = [parts[0][:1]] * (rows - sum(map(len, parts)))
    joined = np.concatenate([*parts, *padding], casting="no")
    joined.flags.writeable = False
    return joined


def _are_alike(calls: Sequence[Sequence[Array]], joined: Sequence[Array]) -> bool:
    """Equal calls or rows, or zeros, would not show a scale that is taken over the whole batch."""
    filled = [inputs for inputs in calls if any(each.any() for each in inputs)]
    distinct_calls = {tuple(each.tobytes() for each in inputs) for inputs in filled}
    distinct_rows = {tuple(each.tobytes() for each in row) for row in zip(*joined, strict=True)}
    return len(distinct_calls) <= 1 or len(distinct_rows) == 1


def _agree(actual: Array, expected: Array) -> bool:
    """Another batch size sums in another order, whose error follows a row's large values."""
    if (rtol := DEFAULT_RTOL.get(expected.dtype.name)) is None:
        return compare(actual, expected).passed
    sizes = np.abs(expected.astype(np.float64))
    scale = min(float(sizes.max(initial=0, where=np.isfinite(sizes))), _LARGE * scale_of(expected))
    return compare(actual, expected, rtol=rtol, atol=rtol * scale).passed
