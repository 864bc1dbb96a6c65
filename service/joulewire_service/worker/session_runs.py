"""A call that onnxruntime runs: its reply, and its comparison with the reference."""

from collections.abc import Sequence

from msgspec import Raw

from joulewire_protocol.buffers import PrivatePool
from joulewire_protocol.errors import UnsupportedError
from joulewire_protocol.tensors import Array, TensorType
from joulewire_service.messages.config import Config
from joulewire_service.messages.results import NULL, RunResult, Work
from joulewire_service.messages.tasks import KeepReply, RunTask
from joulewire_service.messages.usage import Stopwatch, Usage
from joulewire_service.worker import replies
from joulewire_service.worker.check_policy import require_time_to_verify
from joulewire_service.worker.executors.onnx_runtime import Session
from joulewire_service.worker.input_binding import Argument, Call, arrays_of, bind
from joulewire_service.worker.object_cache import new_tensors
from joulewire_service.worker.onnx_program import ModelProgram
from joulewire_service.worker.planner import Planner
from joulewire_service.worker.process_interface import Host
from joulewire_service.worker.verification import verify


class SessionRunner:
    def __init__(self, planner: Planner, pool: PrivatePool, config: Config, host: Host) -> None:
        self._planner, self._pool, self._config, self._host = planner, pool, config, host

    def call_to_verify(
        self, program: ModelProgram, inputs: Sequence[Argument], deadline: float
    ) -> Call:
        """The same call as a graph. A verification that cannot be made is refused at once."""
        try:
            call = bind(program, inputs)
        except UnsupportedError as error:
            raise UnsupportedError(
                f"the reference cannot verify onnxruntime here, since {error}. Run without verify"
            ) from None
        require_time_to_verify(self._planner.plan(call, "reference", "native"), deadline)
        return call

    def answer(
        self,
        task: RunTask,
        session: Session,
        inputs: Sequence[Argument],
        to_verify: Call | None,
        payload_bytes: int,
    ) -> tuple[RunResult, Usage, list[Array]]:
        self._planner.last_device = session.device
        stopwatch = Stopwatch()
        outputs = session.run(arrays_of(inputs))
        running = stopwatch.stop()
        packed = replies.pack_copies(task.reply, outputs, self._host, self._pool, self._config)

        verification, verifying = NULL, None
        if task.verify and to_verify:
            stopwatch = Stopwatch()
            found = verify(
                to_verify.graph,
                to_verify.arrays(),
                outputs,
                options=task.verify.options("native"),
                subject=None,
                reference=self._planner.executors["reference"].executor,
                memory_bytes=self._config.memory_bytes,
            )
            verification, verifying = Raw(found.model_dump_json()), stopwatch.stop()

        keep = isinstance(task.reply, KeepReply)
        result = RunResult(
            "onnxruntime",
            Work(None, None, payload_bytes + packed.payload_bytes),
            slots=packed.slots,
            kept=new_tensors(map(TensorType.of, outputs)) if keep else (),
            verification=verification,
        )
        return result, Usage(session.device, running, None, verifying), packed.buffers
