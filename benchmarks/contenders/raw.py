"""The limit: blocking TCP, a length, and reused buffers that start on 64 bytes."""

import socket
from functools import cache

import numpy as np


@cache
def _buffer(elements, role):
    padded = np.zeros(elements + 16, np.float32)
    start = -padded.ctypes.data % 64 // 4
    return padded[start : start + elements]


def _receive(connection, array):
    view = array.data.cast("B")
    while view:
        if not (count := connection.recv_into(view)):
            raise EOFError
        view = view[count:]
    return array


def serve(port):
    with socket.create_server(("127.0.0.1", port)) as listener:
        while True:
            with listener.accept()[0] as connection:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while head := connection.recv(8, socket.MSG_WAITALL):
                    elements = int.from_bytes(head)
                    x = _receive(connection, _buffer(elements, "in"))
                    connection.sendall(np.add(x, 1, out=_buffer(elements, "out")).data)


def client(port):
    connection = socket.create_connection(("127.0.0.1", port))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def call(x):
        connection.sendmsg([x.size.to_bytes(8), x.data])  # it blocks until all is sent
        return _receive(connection, _buffer(x.size, "result"))

    return call
