"""The main program of a local worker: it feeds an engine from a socket and shared memory."""

import gc
import mmap
import os
import signal
import socket
import sys
import threading
from collections.abc import Sequence

import numpy as np

from joulewire_protocol.buffers import POOLED_BYTES, aligned_bytes
from joulewire_protocol.errors import JoulewireError
from joulewire_protocol.tensors import Array
from joulewire_service import logs, system
from joulewire_service.messages import channel
from joulewire_service.messages.config import Config
from joulewire_service.messages.frames import PREFIX, FrameDecoder, Reference, frame
from joulewire_service.messages.results import Failure
from joulewire_service.worker.engine import Engine

_DECODER: FrameDecoder[channel.ToWorker] = FrameDecoder(channel.ToWorker)


class Channel:
    """The worker's end of the conversation, and the engine's `Host`."""

    def __init__(self, messages: socket.socket, descriptors: socket.socket) -> None:
        self._messages, self._descriptors = messages, descriptors
        self._reader = os.fdopen(messages.fileno(), "rb", closefd=False)
        self._mappings: dict[tuple[str, bool], Array] = {}
        self._allocated: dict[int, tuple[Array, str]] = {}
        self._gone: list[str] = []
        self._reply_block: Reference | None = None  # one that came with the task
        self._preparing = False

    def serve(self, config: Config) -> None:
        try:
            engine = Engine(config, self)
        except JoulewireError as error:
            self._send(Failure.of(error))
            return
        self.announce(engine.ready())
        while True:
            self._serve_one(engine)
            if self._gone:
                for key in self._gone:
                    engine.forget(key)
                    self._mappings.pop((key, False), None)
                    self._mappings.pop((key, True), None)
                self._gone.clear()
                gc.collect(0)  # JAX lets go of borrowed inputs only in a collection

    def fetch(self, keys: Sequence[str]) -> list[tuple[channel.ObjectInfo, Array]]:
        answer, references, inline = self._ask(channel.Fetch(tuple(keys)))
        assert isinstance(answer, channel.Supply)
        return list(zip(answer.objects, self._readable(references, inline), strict=True))

    def allocate(self, size: int) -> Array:
        if size < POOLED_BYTES:
            return aligned_bytes(size)
        if isinstance(block := self._reply_block, tuple) and block[1] == size:
            self._reply_block = None
        else:
            (block,) = self._ask(channel.Allocate(size))[1]
        assert isinstance(block, tuple)
        buffer = self._map(block[0], writable=True)[:size]
        self._allocated[id(buffer)] = buffer, block[0]
        return buffer

    def announce(self, message: channel.Importing | channel.Ready) -> None:
        if isinstance(message, channel.Ready):
            gc.freeze()  # JAX's own objects would make every full collection take 100 ms
        self._send(message)

    def begin_preparing(self) -> None:
        if not self._preparing:
            self._preparing = True
            self._send(channel.Preparing())

    def end_preparing(self) -> None:
        if self._preparing:
            self._preparing = False
            self._ask(channel.Prepared())

    def _serve_one(self, engine: Engine) -> None:
        message, references, inline = self._receive()
        if isinstance(message, channel.Submit):
            self._reply_block = references[1] if len(references) > 1 else None
            (body,) = self._readable(references[:1], inline)
            self._send(*engine.handle(message, body))
            self._allocated.clear()
            self._preparing = False

    def _ask(
        self, question: channel.FromWorker
    ) -> tuple[channel.ToWorker, list[Reference], list[Array]]:
        self._send(question)
        while isinstance((received := self._receive())[0], channel.Forget):
            pass
        if isinstance(received[0], Failure):
            raise received[0].error()
        return received

    def _send(self, message: channel.FromWorker, buffers: Sequence[Array] = ()) -> None:
        keyed = [(each.data, self._allocated.get(id(each), (None, None))[1]) for each in buffers]
        self._messages.sendall(frame(message, keyed))

    def _receive(self) -> tuple[channel.ToWorker, list[Reference], list[Array]]:
        prefix = self._reader.read(PREFIX.size)
        if not prefix:
            os._exit(0)
        message, references = _DECODER.decode(self._reader.read(PREFIX.unpack(prefix)[0]))
        inline = [aligned_bytes(size) for size in references if isinstance(size, int)]
        for buffer in inline:
            self._reader.readinto(buffer.data)
            buffer.flags.writeable = False
        if isinstance(message, channel.Forget):
            self._gone.append(message.key)
        return message, references, inline

    def _readable(self, references: list[Reference], inline: list[Array]) -> list[Array]:
        remaining = iter(inline)
        return [
            next(remaining) if isinstance(each, int) else self._map(each[0], False)[: each[1]]
            for each in references
        ]

    def _map(self, key: str, writable: bool) -> Array:
        if (key, writable) not in self._mappings:
            self._send(channel.Map(key))
            size, (descriptor,), _, _ = socket.recv_fds(self._descriptors, 8, 1)
            access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
            memory = mmap.mmap(descriptor, int.from_bytes(size), access=access)
            os.close(descriptor)
            self._mappings[key, writable] = np.frombuffer(memory, np.uint8)
        return self._mappings[key, writable]


def _exit_with_server() -> None:
    os.read(sys.stdin.fileno(), 1)  # the server holds the other end, and never writes
    os._exit(0)


def main() -> None:
    system.become_expendable()
    threading.Thread(target=_exit_with_server, daemon=True).start()
    # A service manager signals every process at once, but the server still has jobs to drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    messages, descriptors, document = sys.argv[1:]
    config = Config.model_validate_json(document)
    logs.configure(config.log_format, "warning")
    channel = Channel(socket.socket(fileno=int(messages)), socket.socket(fileno=int(descriptors)))
    channel.serve(config)


if __name__ == "__main__":
    main()
