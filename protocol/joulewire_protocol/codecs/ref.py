"""ref: a count, then for each tensor its rank, dims, length and row-major float64 values."""

import math
import struct
from typing import Any

from joulewire_protocol.codecs.layout import Reader, bytes_of, check_shape
from joulewire_protocol.codecs.message import DEFAULT_LIMITS, Chunks, Limits, Message, label_of
from joulewire_protocol.codecs.numbers import widen
from joulewire_protocol.errors import PayloadError, UnsupportedError
from joulewire_protocol.tensors import DTYPES


def encode(message: Message) -> Chunks:
    chunks: Chunks = [struct.pack("<I", len(message.tensors))]
    for index, array in enumerate(message.arrays()):
        label = label_of(index, message.names[index])
        if array.dtype.kind == "c":
            raise UnsupportedError(f"{label}: ref cannot hold {array.dtype}; use bundle or json")
        chunks.append(struct.pack(f"<I{array.ndim + 1}Q", array.ndim, *array.shape, array.size))
        chunks.append(bytes_of(widen(array, label, UnsupportedError).reshape(-1)))
    return chunks


def decode(data: Any, limits: Limits = DEFAULT_LIMITS) -> Message:
    reader = Reader(data)
    label = "the tensor count"
    (count,) = reader.unpack("<I", label)
    arrays = []
    for index in range(count):
        label = label_of(index)
        if index == limits.max_tensors:
            limits.check("max_tensors", count, "the number of tensors")
        (rank,) = reader.unpack("<I", f"the rank of {label}")
        shape = reader.sizes(rank, limits, "dims", label)
        (length,) = reader.unpack("<Q", f"the length of {label}")
        values = reader.elements(DTYPES["float64"], length, label)
        if length != math.prod(shape):
            raise PayloadError(
                f"{label}: length {length} disagrees with shape {list(shape)}, "
                f"which has {math.prod(shape)} elements"
            )
        check_shape(values.dtype, shape, limits, label)
        arrays.append(values.reshape(shape))
    reader.finish(label)
    return Message(arrays, payload_bytes=reader.position)
