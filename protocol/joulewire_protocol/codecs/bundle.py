"""The bundle: magic, version, a JSON header, and one data region on a 64-byte boundary."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from joulewire_protocol.buffers import ALIGNMENT, round_up, typed_view
from joulewire_protocol.codecs.json import check_depth
from joulewire_protocol.codecs.layout import (
    Layout,
    Reader,
    bytes_of,
    check_shape,
    flatten,
    strided_view,
)
from joulewire_protocol.codecs.message import (
    DEFAULT_LIMITS,
    Chunks,
    Entry,
    Limits,
    Message,
    Resident,
    is_integer,
    label_of,
    parse_integers,
    parse_name,
    parse_resident,
)
from joulewire_protocol.errors import PayloadError, UnsupportedError
from joulewire_protocol.tensors import DTYPE_NAMES, DTYPES, MAX_BYTES, Dtype, TensorType

MAGIC = b"\x89JWB"
_VERSION = 1
PREFIX = struct.Struct("<4sIQ")
_SLOT_KEYS = {"dtype", "shape", "strides", "start", "offset", "count", "name"}


class Slot(NamedTuple):
    """Where one tensor lies: `offset` bytes into the data region, then as `layout` says."""

    dtype: Dtype
    layout: Layout
    offset: int

    @property
    def nbytes(self) -> int:
        return self.layout.count * self.dtype.itemsize

    @property
    def end(self) -> int:
        return self.offset + self.nbytes

    def document(self) -> dict[str, Any]:
        shape, strides, start, count = self.layout
        return {
            "dtype": DTYPE_NAMES[self.dtype],
            "shape": shape,
            "strides": strides,
            "start": start,
            "offset": self.offset,
            "count": count,
        }


def compose(
    tensors: Sequence[tuple[TensorType, Layout]], *, alignment: int = ALIGNMENT
) -> list[Slot]:
    """Place tensors in order, each on a multiple of `alignment` and of its dtype's size."""
    if not tensors:
        raise UnsupportedError("a bundle's data region needs at least one tensor")
    slots, end = [], 0
    for index, ((dtype, shape), layout) in enumerate(tensors):
        if layout.shape != shape:
            raise PayloadError(
                f"tensor {index}: the layout's shape {list(layout.shape)} is not {list(shape)}"
            )
        slots.append(Slot(dtype, layout, round_up(end, max(alignment, dtype.itemsize))))
        end = slots[-1].end
        if end > MAX_BYTES:
            raise PayloadError(
                f"tensor {index}: the bundle would be {end} bytes, too large to hold"
            )
    return slots


def encode_header(entries: Sequence[dict[str, Any]], fields: dict[str, Any]) -> bytes:
    """All that comes before the data region."""
    header = to_json({"tensors": entries, **fields})
    header += b" " * (-(PREFIX.size + len(header)) % ALIGNMENT)
    return PREFIX.pack(MAGIC, _VERSION, len(header)) + header


def encode(message: Message) -> Chunks:
    entries: list[dict[str, Any]] = []
    stored = []
    for index, (tensor, name) in enumerate(zip(message.tensors, message.names, strict=True)):
        entries.append({} if name is None else {"name": name})
        parse_name(entries[-1], index)
        if isinstance(tensor, Resident):
            entries[-1] |= tensor.document()
        else:
            stored.append((entries[-1], *flatten(message.array(index))))
    region: Chunks = []
    if stored:
        end = 0
        slots = compose([(TensorType(data.dtype, at.shape), at) for _, data, at in stored])
        for slot, (entry, storage, _) in zip(slots, stored, strict=True):
            entry |= slot.document()
            region += (bytes(slot.offset - end), bytes_of(storage))
            end = slot.end
    return [encode_header(entries, message.fields), *filter(len, region)]


def decode(data: Any, limits: Limits = DEFAULT_LIMITS) -> Message:
    reader = Reader(data)
    entries, fields = read_header(reader, limits)
    region_start = reader.position
    tensors: list[Entry] = []
    names = []
    label, payload_bytes = "the header", 0
    for index, entry in enumerate(entries):
        if type(entry) is not dict:
            raise PayloadError(f"tensor {index}: its entry in the header must be an object")
        names.append(parse_name(entry, index))
        label = label_of(index, names[-1])
        if "id" in entry:
            tensors.append(parse_resident(entry, label))
            continue
        slot = parse_slot(entry, limits, label)
        gap = region_start + slot.offset - reader.position
        if gap < 0:
            raise PayloadError(f"{label}: offset {slot.offset} overlaps the tensor before it")
        reader.take(gap + slot.nbytes, f"the data of {label}")
        region = reader.data[region_start:]
        storage = typed_view(region, slot.dtype, slot.offset, slot.layout.count, label)
        tensors.append(strided_view(reader.usable(storage), slot.layout, label))
        payload_bytes += slot.nbytes
    reader.finish(label)
    return Message(tensors, names, fields, payload_bytes)


def read_header(reader: Reader, limits: Limits) -> tuple[list[Any], dict[str, Any]]:
    """The tensors' entries and the other fields, leaving `reader` at the data region."""
    reader.expect_magic(MAGIC, "a bundle")
    version, length = reader.unpack("<IQ", "the bundle's prefix")
    if version != _VERSION:
        raise PayloadError(
            f"this is bundle version {version}, and only {_VERSION} is known; upgrade joulewire"
        )
    raw = reader.take(length, "the bundle's header")
    limits.check("max_bundle_header_bytes", length, "the size of the bundle's header")
    if reader.position % ALIGNMENT:
        raise PayloadError(f"the bundle's header must be padded to end on {ALIGNMENT} bytes")
    text = raw.tobytes()
    try:
        fields = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise PayloadError(f"the bundle's header is not valid JSON: {error}") from None
    check_depth(text, limits)
    if type(fields) is not dict or type(fields.get("tensors")) is not list:
        raise PayloadError('the bundle\'s header must be an object with a list of "tensors"')
    entries = fields.pop("tensors")
    limits.check("max_tensors", len(entries), "the number of tensors")
    return entries, fields


def parse_slot(entry: dict[str, Any], limits: Limits, label: str) -> Slot:
    if unknown := entry.keys() - _SLOT_KEYS:
        raise PayloadError(f"{label}: {min(unknown)!r:.40} is not a field of a slot")
    name = entry.get("dtype")
    if not isinstance(name, str) or name not in DTYPES:
        raise PayloadError(f"{label}: dtype {name!r:.40} is not one of {', '.join(DTYPES)}")
    dtype = DTYPES[name]
    shape = parse_integers(entry, "shape", label)
    check_shape(dtype, shape, limits, label)
    for key in ("start", "offset", "count"):
        if not is_integer(entry.get(key)) or entry[key] < 0:
            raise PayloadError(f"{label}: {key!r} must be a 64-bit integer, zero or more")
    layout = Layout(shape, parse_integers(entry, "strides", label), entry["start"], entry["count"])
    return Slot(dtype, layout, entry["offset"])
