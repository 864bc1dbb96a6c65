"""Where a run's outputs are written, and how they leave the worker.

Each kind of reply is made before the run, so that one which cannot be given is refused first.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from joulewire_protocol.buffers import PrivatePool
from joulewire_protocol.codecs import Codec, Message, bundle, json
from joulewire_protocol.codecs.layout import Layout
from joulewire_protocol.tensors import Array, TensorType
from joulewire_service.engine.config import Config
from joulewire_service.engine.holdings import Host
from joulewire_service.engine.programs import describe_type

# The most that one element takes once encoded, where that is not its own size.
_ENCODED_BYTES = {"json": 26, "ref": 8}


class Packed(NamedTuple):
    entries: list[dict[str, Any]]  # for the server's part of the reply
    buffers: list[Array]
    payload_bytes: int


class Reply(Protocol):
    outputs: list[Array]

    def pack(self) -> Packed: ...


def array_in(buffer: Array, tensor: TensorType) -> Array:
    return buffer.view(tensor.dtype).reshape(tensor.shape)


class Kept:
    """Each output has a buffer of its own, which becomes a resident tensor."""

    def __init__(self, types: Sequence[TensorType], host: Host) -> None:
        self._types = types
        self._buffers = [host.allocate(tensor.nbytes) for tensor in types]
        self.outputs = list(map(array_in, self._buffers, types))

    def pack(self) -> Packed:
        return Packed(list(map(describe_type, self._types)), self._buffers, 0)


class Bundled:
    """The outputs are written straight into the reply's data region."""

    def __init__(self, types: Sequence[TensorType], host: Host) -> None:
        laid_out = [(tensor, Layout.row_major(tensor.shape)) for tensor in types]
        self._slots = bundle.compose(laid_out) if types else []
        self._region = host.allocate(self._slots[-1].end if types else 0)
        self.outputs = []
        end = 0
        for slot, tensor in zip(self._slots, types, strict=True):
            if slot.offset > end:
                self._region[end : slot.offset] = 0  # it holds another request's bytes
            end = slot.end
            self.outputs.append(array_in(self._region[slot.offset : end], tensor))

    def pack(self) -> Packed:
        entries = [slot.document() for slot in self._slots]
        return Packed(entries, [self._region], sum(slot.nbytes for slot in self._slots))


class Encoded:
    """The outputs are encoded after the run. For JSON, that is the list of tensors alone."""

    def __init__(
        self,
        types: Sequence[TensorType],
        host: Host,
        codec: Codec,
        pool: PrivatePool,
        config: Config,
    ) -> None:
        self._host = host
        self._encode = json.encode_tensors if codec.name == "json" else codec.encode
        self._encode(Message([np.empty(0, tensor.dtype) for tensor in types]))
        size = sum(t.nbytes + 2 * t.size * _ENCODED_BYTES.get(codec.name, 0) for t in types)
        config.check(
            "memory_bytes", size, f"the memory needed to write the outputs as {codec.name}"
        )
        self.outputs = [array_in(pool.allocate(tensor.nbytes), tensor) for tensor in types]

    def pack(self) -> Packed:
        buffer = join(self._encode(Message(self.outputs)), self._host)
        return Packed([], [buffer], len(buffer))


def join(chunks: Sequence[bytes | memoryview], host: Host) -> Array:
    buffer = host.allocate(sum(map(len, chunks)))
    view, end = buffer.data, 0
    for chunk in chunks:
        view[end : end + len(chunk)] = chunk
        end += len(chunk)
    return buffer
