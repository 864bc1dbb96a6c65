"""CKHD version 1: one float32, int32 or bool tensor, with its strides and physical storage."""

import struct
from typing import Any

import numpy as np

from joulewire_protocol.codecs.layout import (
    Layout,
    Reader,
    bytes_of,
    check_shape,
    flatten,
    strided_view,
)
from joulewire_protocol.codecs.message import DEFAULT_LIMITS, Chunks, Limits, Message
from joulewire_protocol.errors import PayloadError, UnsupportedError
from joulewire_protocol.tensors import DTYPES, Array

MAGIC = b"CKHD"
_VERSION = 1
_DTYPE_BY_TAG = (DTYPES["float32"], DTYPES["int32"], DTYPES["bool"])
_LABEL = "tensor 0"


class _Decoded:
    """The `base` of a decoded array, by which it encodes back with its gaps and spare storage.

    A view of that array has the array as its base, so a slice never takes the rest along.
    """

    def __init__(self, storage: Array, layout: Layout) -> None:
        self.storage, self.layout = storage, layout
        self.view = strided_view(storage, layout, _LABEL)
        self.__array_interface__ = self.view.__array_interface__


def encode(message: Message) -> Chunks:
    array = message.only_array("ckhd")
    if array.dtype not in _DTYPE_BY_TAG:
        raise UnsupportedError(
            f"ckhd holds float32, int32 or bool, not {array.dtype}; use bundle or npy"
        )
    base: object = array.base
    if isinstance(base, _Decoded) and (base.view.dtype, base.view.shape) == (
        array.dtype,
        array.shape,
    ):
        storage, layout = base.storage, base.layout
    else:
        reversed_axis = any(step < 0 for step in array.strides)  # its strides are unsigned
        storage, layout = flatten(np.ascontiguousarray(array) if reversed_axis else array)
    header = struct.pack(
        f"<4sBBI{2 * array.ndim + 1}Q",
        *(MAGIC, _VERSION, _DTYPE_BY_TAG.index(array.dtype), array.ndim),
        *(*layout.shape, *layout.strides, layout.count),
    )
    return [header, bytes_of(storage)]


def decode(data: Any, limits: Limits = DEFAULT_LIMITS) -> Message:
    reader = Reader(data)
    reader.expect_magic(MAGIC, "ckhd")
    version, tag, rank = reader.unpack("<BBI", f"the header of {_LABEL}")
    if version != _VERSION:
        raise PayloadError(f"this is ckhd version {version}; only version {_VERSION} is known")
    if tag >= len(_DTYPE_BY_TAG):
        raise PayloadError(f"{_LABEL}: dtype tag {tag} is not 0 (float32), 1 (int32) or 2 (bool)")
    shape = reader.sizes(rank, limits, "dims", _LABEL)
    strides = reader.sizes(rank, limits, "strides", _LABEL)
    (count,) = reader.unpack("<Q", f"the count of {_LABEL}")
    check_shape(_DTYPE_BY_TAG[tag], shape, limits, _LABEL)
    storage = reader.elements(_DTYPE_BY_TAG[tag], count, _LABEL)
    reader.finish(_LABEL)
    array = np.asarray(_Decoded(storage, Layout(shape, strides, 0, count)))
    return Message([array], payload_bytes=reader.position)
