"""Arrow Flight's `do_exchange`: once for each call, or as one stream that stays open."""

import pyarrow as pa
from pyarrow import flight

_SCHEMA = pa.schema([("x", pa.float32())])
_DESCRIPTOR = flight.FlightDescriptor.for_command(b"add_one")


def _batch(x):
    return pa.record_batch([pa.array(x)], schema=_SCHEMA)


class _Server(flight.FlightServerBase):
    def do_exchange(self, context, descriptor, reader, writer):
        writer.begin(_SCHEMA)
        for chunk in reader:
            writer.write_batch(_batch(chunk.data.column(0).to_numpy() + 1))


def serve(port):
    _Server(f"grpc://127.0.0.1:{port}").serve()


def _open(connection):
    writer, reader = connection.do_exchange(_DESCRIPTOR)
    writer.begin(_SCHEMA)
    return writer, reader


def client(port):
    connection = flight.connect(f"grpc://127.0.0.1:{port}")

    def call(x):
        writer, reader = _open(connection)
        with writer:
            writer.write_batch(_batch(x))
            writer.done_writing()
            return reader.read_chunk().data.column(0).to_numpy()

    return call


def stream(port):
    connection = flight.connect(f"grpc://127.0.0.1:{port}")
    writer, reader = _open(connection)

    def call(x, connection=connection):  # the stream lasts only as long as its connection
        writer.write_batch(_batch(x))
        return reader.read_chunk().data.column(0).to_numpy()

    return call
