"""Loads, warms and unloads the operator's `--models`. One that fails leaves the rest served."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from msgspec.structs import replace

from joulewire_protocol.codecs import bundle
from joulewire_protocol.errors import BusyError, JoulewireError, RequestError, WorkerLostError
from joulewire_service.pool.interface import Worker
from joulewire_service.pool.shared_memory import Buffer
from joulewire_service.server.batching import BatchPolicy, why_unbatchable
from joulewire_service.server.context import RequestContext
from joulewire_service.server.stores.model_config import ModelConfig
from joulewire_service.server.stores.model_repository import find_model, list_models, warmup_inputs
from joulewire_service.server.stores.programs import StoredProgram
from joulewire_tracer.onnx import read_model

if TYPE_CHECKING:
    from joulewire_service.server.service import Service

log = logging.getLogger(__name__)
_Value = TypeVar("_Value")


class _Sample(NamedTuple):
    model: str
    name: str
    body: Buffer


class ModelLoader:
    def __init__(self, service: "Service", folder: Path) -> None:
        self._service, self._folder, self._store = service, folder, service.programs
        self._changing = asyncio.Lock()
        self._samples: WeakKeyDictionary[StoredProgram, list[_Sample]] = WeakKeyDictionary()
        self._rewarming: set[asyncio.Task[None]] = set()
        service.scheduler.on_added.append(self._on_new_worker)

    async def names(self) -> dict[str, Path]:
        return await asyncio.to_thread(list_models, self._folder)

    async def load_all(self) -> None:
        if not (entries := await self.names()):
            log.warning(
                "%s holds no .onnx file, and no folder like NAME/1/model.onnx", self._folder
            )
        for name, entry in entries.items():
            await self._load(name, entry)

    async def load(self, name: str) -> bool:
        """Reads it anew; False if there is none. What was served is, until that is warm."""
        if (entry := (await self.names()).get(name)) is None:
            return False
        if reason := await self._load(name, entry):
            raise RequestError(f"the model {name!r} failed to load: {reason}")
        return True

    async def unload(self, name: str) -> bool:
        """The requests that have begun go on to their ends."""
        async with self._changing:
            if not (self._store.is_mounted(name) or name in await self.names()):
                return False
            self._store.unload(name)
        log.info("unloaded model %a", name)
        return True

    async def _load(self, name: str, entry: Path) -> str | None:
        """Gives the reason if it fails, without the server's own paths."""
        async with self._changing:
            try:
                self._store.check_mountable(name)
                config, files = await asyncio.to_thread(find_model, entry)
                if config.ignored:
                    ignored = ", ".join(config.ignored)
                    log.warning("model %a: config.pbtxt settings not honoured: %s", name, ignored)
                samples = await self._read_samples(name, entry, config)
                versions = [
                    await self._prepare(name, version, file, config, samples)
                    for version, file in files.items()
                ]
                self._store.mount(name, versions)
            except JoulewireError as error:
                reason = str(error).replace(f"{self._folder}{os.sep}", "")
                if self._store.is_mounted(name):
                    log.warning("model %a is served as it was, since: %s", name, error)
                else:
                    log.warning("model %a is not served: %s", name, error)
                    self._store.unmount(name, f"it failed to load: {reason}")
                return reason
        log.info("serving model %s, version %s", name, ", ".join(files))
        return None

    async def _read_samples(self, name: str, entry: Path, config: ModelConfig) -> list[_Sample]:
        samples, most = [], self._service.settings.max_body_bytes
        for warmup in config.warmups:
            inputs = await asyncio.to_thread(warmup_inputs, entry, warmup, most)
            body = await self._shared(b"".join(bundle.encode(inputs)))
            samples += [_Sample(name, warmup.name, body)] * warmup.repeats
        return samples

    async def _prepare(
        self, name: str, version: str, file: Path, config: ModelConfig, samples: list[_Sample]
    ) -> StoredProgram:
        body = await self._shared(await asyncio.to_thread(read_model, file))
        inspect = partial(self._service.inspect, codec="onnx", body=body, trusted=True)
        program = await self._when_admitted(name, inspect)
        program.description = replace(program.description, version=version)
        if config.max_batch_size and (reason := why_unbatchable(program.description)):
            log.warning("model %a is not batched: %s", name, reason)
            program.unbatchable = f"its max_batch_size has no effect, since {reason}"
        elif config.max_batch_size:
            program.batch(BatchPolicy(name, config.max_batch_size, config.delay_seconds))
        if samples:
            self._samples[program] = samples
            workers = self._service.scheduler.workers
            await asyncio.gather(*(self._warm(program, samples, each) for each in workers))
        return program

    async def _shared(self, data: bytes) -> Buffer:
        buffer = self._service.memory.allocate(len(data))
        await asyncio.to_thread(
            np.copyto, np.frombuffer(buffer.data, "B"), np.frombuffer(data, "B")
        )
        return buffer

    async def _when_admitted(
        self, name: str, attempt: Callable[[RequestContext], Awaitable[_Value]]
    ) -> _Value:
        """Waits out a full queue, or a cluster that has no worker yet."""
        while True:
            context = self._service.new_context(self._service.users.admin)
            context.id = context.program = name
            try:
                return await attempt(context)
            except BusyError:
                await asyncio.sleep(0.1 if self._service.scheduler.workers else 1)
            finally:
                context.reservation.release()

    async def _warm(self, program: StoredProgram, samples: Sequence[_Sample], on: Worker) -> None:
        for model, name, body in samples:
            run = partial(self._service.warm, program=program, body=body, worker=on)
            try:
                await self._when_admitted(model, run)
            except JoulewireError as error:
                raise type(error)(f"the warm-up {name!r:.80} failed: {error}") from None

    def _on_new_worker(self, worker: Worker) -> None:
        for program in list(self._samples):
            task = asyncio.create_task(self._rewarm(program, worker))
            self._rewarming.add(task)
            task.add_done_callback(self._rewarming.discard)

    async def _rewarm(self, program: StoredProgram, worker: Worker) -> None:
        try:
            await self._warm(program, self._samples.get(program, ()), worker)
        except JoulewireError as error:
            log.warning("worker %d is cold for a model: %s", worker.pid, error)
            if isinstance(error, WorkerLostError):  # or it might kill every new worker in turn
                self._samples.pop(program, None)
