"""The engine: one task and its body in; a result, its usage and its buffers out."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import assert_never

import numpy as np

from joulewire_protocol.buffers import PrivatePool
from joulewire_protocol.codecs.oip.requests import all_binary, inflate
from joulewire_protocol.errors import JoulewireError, LimitError
from joulewire_protocol.tensors import Array
from joulewire_service.messages import tasks
from joulewire_service.messages.channel import Done, Importing, Ready, Submit
from joulewire_service.messages.config import Config
from joulewire_service.messages.results import (
    DecodedOip,
    Failure,
    Inspection,
    ProfileBegun,
    Result,
    StepDone,
)
from joulewire_service.messages.usage import CPU, Stopwatch, Usage
from joulewire_service.profiling.worker_steps import ProfileRun
from joulewire_service.worker import replies
from joulewire_service.worker.batches import BatchRunner
from joulewire_service.worker.blas import BlasThreads
from joulewire_service.worker.executors.registry import Executors
from joulewire_service.worker.groups import run_group
from joulewire_service.worker.input_binding import find_program, gather_inputs
from joulewire_service.worker.object_cache import ObjectCache, decode
from joulewire_service.worker.onnx_program import ModelProgram
from joulewire_service.worker.planner import Planner
from joulewire_service.worker.process_interface import Host
from joulewire_service.worker.run_pipeline import Runner
from joulewire_service.worker.sessions import Sessions

log = logging.getLogger(__name__)


class Engine:
    def __init__(self, config: Config, host: Host) -> None:
        self._config, self._host = config, host
        self._executors = Executors(config, self._importing)
        self._planner = Planner(self._executors, config, host)
        self._objects = ObjectCache(config, host)
        self._pool = PrivatePool(config.memory_bytes // 32)
        self._blas = BlasThreads()
        self._sessions = Sessions(self._executors.by_name["xla"].device, config)
        self._runner = Runner(
            self._planner, self._sessions, self._objects, self._pool, self._blas, config, host
        )
        self._batches = BatchRunner(self._runner, self._objects, self._pool, config, host)
        self._profile: ProfileRun | None = None

    def ready(self) -> Ready:
        xla, problem = self._executors.by_name["xla"], self._executors.xla_problem
        if problem:
            log.warning("%s", problem)
        return Ready(xla.device, xla.precisions, problem)

    @contextmanager
    def _importing(self) -> Iterator[None]:
        self._host.announce(Importing())
        try:
            yield
            self._blas.find_libraries()
        finally:
            self._host.announce(self.ready())

    def forget(self, key: str) -> None:
        self._objects.forget(key)
        self._sessions.forget(key)
        self._runner.prepared_calls.clear()

    def handle(self, submit: Submit, body: Array) -> tuple[Done, list[Array]]:
        """Never raises: a task that fails has a usage too."""
        task, stopwatch = submit.task, Stopwatch()
        self._planner.last_device = CPU
        try:
            if isinstance(task, tasks.RunTask):
                return self._runner.run(task, body, submit.seconds_left, submit.crowded)
            if isinstance(task, tasks.GroupTask):
                return run_group(task, submit, body, self.handle)
            if isinstance(task, tasks.BatchTask):
                return self._batches.run(task, body, submit.seconds_left, submit.crowded)
            self._runner.prepared_calls.clear()
            self._blas.share(submit.crowded)
            if isinstance(task, tasks.Repeat):
                profile = self._current_profile()
                usage = self._objects.with_room(lambda: profile.repeat(task))
                return Done(StepDone(), usage), []
            result, buffers = self._handle_other(task, body)
        except JoulewireError as error:
            result, buffers = Failure.of(error), []
        except MemoryError:
            message = "the job ran out of memory; split it into smaller ones"
            result, buffers = Failure.of(LimitError(message)), []
        except Exception:
            log.exception("request %s failed", task.request_id)
            message = "the worker failed unexpectedly; the log has the cause, under "
            message += task.request_id
            result, buffers = Failure.of(JoulewireError(message)), []
        return Done(result, Usage(self._planner.last_device, stopwatch.stop())), buffers

    def _handle_other(
        self,
        task: tasks.InspectTask
        | tasks.DecodeOipTask
        | tasks.BeginProfile
        | tasks.WarmUp
        | tasks.EndProfile,
        body: Array,
    ) -> tuple[Result, list[Array]]:
        match task:
            case tasks.InspectTask():
                return self._inspect(task.program), []
            case tasks.DecodeOipTask():
                return self._decode_oip(task, body)
            case tasks.BeginProfile():
                return self._begin_profile(task, body), []
            case tasks.WarmUp():
                profile = self._current_profile()
                return self._objects.with_room(lambda: profile.warm_up(task)), []
            case tasks.EndProfile():
                self._profile = None
                return StepDone(), []
            case _:
                assert_never(task)

    def _inspect(self, key: str) -> Inspection:
        inspection = self._objects.inspect(key)
        if inspection.description.model:
            program = self._objects.program(key)
            if isinstance(program, ModelProgram) and program.trusted:
                self._sessions.admit(program)
        return inspection

    def _decode_oip(self, task: tasks.DecodeOipTask, body: Array) -> tuple[Result, list[Array]]:
        self._host.begin_preparing()
        if task.encoding:
            inflated = inflate(body.data, task.encoding, self._config.max_body_bytes)
            body = np.frombuffer(inflated, np.uint8)
        self._config.check_json(body[: task.json_bytes or len(body)])
        chunks, json_bytes = all_binary(body, task.json_bytes, self._config.codec_limits)
        return DecodedOip(json_bytes), [replies.join(chunks, self._host)]

    def _begin_profile(self, task: tasks.BeginProfile, body: Array) -> ProfileBegun:
        self._profile = None
        message = decode(task.codec, body, self._config, self._host)
        program, named = find_program(task.program, message, self._objects, self._config)
        if task.numbered_sources:
            program = program.with_numbered_sources()
        inputs = gather_inputs(program, named, self._objects, from_ref=task.codec == "ref")
        self._profile = ProfileRun(
            program, inputs, self._planner, self._sessions, self._pool, self._config, self._host
        )
        return self._profile.begin(task)

    def _current_profile(self) -> ProfileRun:
        assert self._profile, "a profile's steps come after its beginning"
        return self._profile
