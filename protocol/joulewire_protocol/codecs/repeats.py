"""Shortcuts for bundles whose tensors are laid out as in one before, as in any hot loop.

They give what `bundle.encode` and `bundle.decode` give. Those do the work the first time.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from joulewire_protocol.buffers import ALIGNMENT, address_of
from joulewire_protocol.codecs import bundle
from joulewire_protocol.codecs.layout import Layout
from joulewire_protocol.codecs.message import Chunks, Entry, Limits, Message
from joulewire_protocol.tensors import Array, Dtype, Shape, TensorType

_FEW = 16  # tensors
_SHORT_HEADER_BYTES = 8192
_REMEMBERED = 256
_REPORT = b',"report":'


def encode(tensors: Sequence[Entry]) -> Chunks:
    arrays = [each for each in tensors if type(each) is np.ndarray and each.flags.c_contiguous]
    if not 0 < len(arrays) == len(tensors) <= _FEW:
        return bundle.encode(Message(tensors))
    before = _before_each(tuple([(each.dtype, each.shape) for each in arrays]))
    chunks: Chunks = []
    for lead, array in zip(before, arrays, strict=True):
        chunks += (lead, array.reshape(-1).view(np.uint8).data)
    return chunks


@lru_cache(_REMEMBERED)
def _before_each(types: tuple[tuple[Dtype, Shape], ...]) -> list[bytes]:
    """The header, then the padding ahead of each further tensor."""
    slots = bundle.compose([(TensorType(*each), Layout.row_major(each[1])) for each in types])
    paddings = [bytes(slot.offset - earlier.end) for earlier, slot in pairwise(slots)]
    return [bundle.encode_header([slot.document() for slot in slots], {}), *paddings]


class Decoder:
    """For buffers that start on 64 bytes. A report may be left as its JSON text, in bytes."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._known: dict[object, tuple[list[Any], Sequence[str | None], int]] = {}

    def decode(self, data: Array) -> Message:
        head = data[:_SHORT_HEADER_BYTES].tobytes()
        start = bundle.PREFIX.size + int.from_bytes(head[8 : bundle.PREFIX.size], "little")
        if start > len(head) or start % ALIGNMENT:
            return bundle.decode(data, self._limits)
        entries, _, report = head[bundle.PREFIX.size : start].partition(_REPORT)
        key = head[:8], entries, len(data) - start, bool(report)
        if (known := self._known.get(key)) is None:
            message = bundle.decode(data, self._limits)
            self._remember(key, message, data[start:])
            return message
        places, names, payload_bytes = known
        arrays = [
            np.ndarray(shape, dtype, data, start + at, steps) for shape, dtype, at, steps in places
        ]
        return Message(
            arrays, names, {"report": report.rstrip()[:-1]} if report else {}, payload_bytes
        )

    def _remember(self, key: object, message: Message, region: Array) -> None:
        places = []
        for each in message.tensors:
            # A bool's bytes must be looked at every time.
            if (
                type(each) is not np.ndarray
                or each.dtype.kind == "b"
                or not np.may_share_memory(each, region)
            ):
                return
            places.append(
                (each.shape, each.dtype, address_of(each) - address_of(region), each.strides)
            )
        if message.fields.keys() <= {"report"}:
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            self._known[key] = places, message.names, message.payload_bytes
