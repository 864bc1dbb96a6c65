"""Shortcuts for bundles whose tensors are laid out as in one before, as in any hot loop.

They give what `bundle.encode` and `bundle.decode` give. Those do the work the first time.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from joulewire_protocol.buffers import POOLED_BYTES, address_of
from joulewire_protocol.codecs import bundle
from joulewire_protocol.codecs.layout import Layout, bytes_of
from joulewire_protocol.codecs.message import Chunks, Entry, Message
from joulewire_protocol.tensors import Array, Dtype, Shape, TensorType

_FEW = 16  # tensors
_SHORT_HEADER_BYTES = 8192
_REMEMBERED = 256
_REPORT = b',"report":'

Place: TypeAlias = tuple[Shape, Dtype, int, Shape]  # with the offset and strides in bytes


def encode(tensors: Sequence[Entry]) -> Chunks:
    types = [(t.dtype, t.shape) for t in tensors if type(t) is np.ndarray and t.flags.c_contiguous]
    if not 0 < len(types) == len(tensors) <= _FEW:
        return bundle.encode(Message(tensors))
    chunks: Chunks = []
    array: Any
    for lead, array in zip(_before_each(tuple(types)), tensors, strict=True):
        small = array.nbytes < POOLED_BYTES
        chunks += lead, array.tobytes() if small else bytes_of(array.reshape(-1))
    return chunks


@lru_cache(_REMEMBERED)
def _before_each(types: tuple[tuple[Dtype, Shape], ...]) -> list[bytes]:
    """The header, then the padding ahead of each further tensor."""
    slots = bundle.compose([(TensorType(*each), Layout.row_major(each[1])) for each in types])
    paddings = [bytes(slot.offset - earlier.end) for earlier, slot in pairwise(slots)]
    return [bundle.encode_header([slot.document() for slot in slots], {}), *paddings]


def head_of(data: Array) -> bytes | None:
    """All that comes before a bundle's data region, unless that is long. Nothing is checked."""
    view = data.data
    end = bundle.PREFIX.size + int.from_bytes(view[8 : bundle.PREFIX.size], "little")
    return bytes(view[:end]) if end <= _SHORT_HEADER_BYTES else None


def places_of(tensors: Sequence[object], data: Array) -> list[Place] | None:
    """Where each lies in `data`; None unless all are views of it that need no looking at."""
    places = []
    for each in tensors:
        # A bool's bytes must be made 0 or 1.
        if (
            type(each) is not np.ndarray
            or each.dtype == bool
            or not np.may_share_memory(each, data)
        ):
            return None
        places.append((each.shape, each.dtype, address_of(each) - address_of(data), each.strides))
    return places


def arrays_at(places: Sequence[Place], data: Array) -> list[Array]:
    """`data` must be aligned as that was of which the places were taken."""
    return [np.ndarray(shape, dtype, data, at, steps) for shape, dtype, at, steps in places]


class ReplyDecoder:
    """For a run's replies, whose header ends with the report. That may be left as JSON text."""

    def __init__(self) -> None:
        self._known: dict[object, list[Place]] = {}

    def decode(self, data: Array) -> tuple[Sequence[Entry], Any]:
        """The tensors and the report."""
        head = head_of(data) or b""
        entries, _, report = head[bundle.PREFIX.size :].partition(_REPORT)
        region = data[len(head) :]
        key = head[:8], entries, len(region)
        if report and (places := self._known.get(key)):
            return arrays_at(places, region), report.rstrip()[:-1]
        message = bundle.decode(data)
        if report and (places := places_of(message.tensors, region)):
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            self._known[key] = places
        return message.tensors, message.fields.get("report")
