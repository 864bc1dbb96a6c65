"""Makes a request's tensors resident without a worker, so that a `put` never waits for a job."""

import asyncio
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from joulewire_protocol.buffers import POOLED_BYTES
from joulewire_protocol.codecs import BY_NAME, Resident
from joulewire_protocol.tensors import Array, TensorType
from joulewire_service.energy import Ledger
from joulewire_service.energy.model import accelerator_model, cpu_model
from joulewire_service.messages.results import RunResult, TensorInfo, Work
from joulewire_service.messages.usage import CPU, Usage, Window
from joulewire_service.pool.interface import Outcome
from joulewire_service.pool.shared_memory import Buffer, SharedMemory
from joulewire_service.server.queue_entries import Finished
from joulewire_service.server.requests import Body
from joulewire_service.server.stores.tensors import TensorStore
from joulewire_service.server.stores.users import User
from joulewire_service.settings import Settings

_CHEAP_BYTES = 32 * 1024  # any codec parses this much in well under a millisecond
_Value = TypeVar("_Value")


class TensorCopier:
    def __init__(self, settings: Settings, memory: SharedMemory, tensors: TensorStore) -> None:
        self._limits, self._memory, self._tensors = settings.codec_limits, memory, tensors
        # The machine's own takes its place, unless the workers are on a cluster.
        self.ledger = Ledger({}, cpu_model(settings.cpu_watts), accelerator_model(None))

    async def copy(self, user: User, body: Body) -> Finished | None:
        """As `identity` with `keep` would finish; None for a body that needs a worker."""
        data = body.buffer.data
        if len(data) > _CHEAP_BYTES and body.types is None and body.codec not in ("npy", "ckhd"):
            return None
        decode = BY_NAME[body.codec].decode
        message = await _off_loop_if_large(len(data), lambda: decode(data, self._limits))
        reordered = any(name and name.startswith("input_") for name in message.names)
        if reordered or "graph" in message.fields or any(map(_is_resident, message.tensors)):
            return None
        arrays = message.arrays()
        size = sum(array.nbytes for array in arrays)  # far above the body's, if one is broadcast
        self._tensors.check_room(user, len(arrays), size)
        buffers = [self._memory.allocate(array.nbytes) for array in arrays]
        scope = self.ledger.begin(CPU)
        try:
            usage = Usage(CPU, await _off_loop_if_large(size, lambda: _fill(buffers, arrays)))
            energy = self.ledger.finish(scope, usage, message.payload_bytes)
        finally:
            self.ledger.abandon(scope)
        kept = tuple(TensorInfo.of(secrets.token_hex(16), TensorType.of(each)) for each in arrays)
        result = RunResult("reference", Work(0, 2 * size, message.payload_bytes), kept=kept)
        return Finished(Outcome(result, buffers, usage, energy), socket.gethostname(), 1, 0.0)


def _is_resident(entry: object) -> bool:
    return isinstance(entry, Resident)


async def _off_loop_if_large(size: int, work: Callable[[], _Value]) -> _Value:
    return work() if size < 8 * POOLED_BYTES else await asyncio.to_thread(work)


def _fill(buffers: Sequence[Buffer], arrays: Sequence[Array]) -> Window:
    start, cpu_start = time.monotonic(), time.thread_time()
    for buffer, array in zip(buffers, arrays, strict=True):
        np.copyto(np.frombuffer(buffer.data, array.dtype).reshape(array.shape), array)
    return Window(start, time.monotonic(), time.thread_time() - cpu_start)
