"""The one table of codecs, by name, media type and file suffix."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from joulewire_protocol.codecs import bundle, ckhd, json, npy, ref
from joulewire_protocol.codecs.message import DEFAULT_LIMITS, Chunks, Limits, Message, Resident
from joulewire_protocol.errors import MediaTypeError, UnsupportedError
from joulewire_protocol.tensors import Array, as_tensor

__all__ = [
    "BY_MEDIA_TYPE", "BY_NAME", "BY_SUFFIX", "DEFAULT_LIMITS", "REPORT_HEADER", "Chunks", "Codec",
    "Limits", "Message", "Resident", "bundle", "codec_named", "decode", "encode", "json",
]  # fmt: skip

REPORT_HEADER = "Joulewire-Report"


class Codec(NamedTuple):
    name: str
    media_type: str
    suffix: str
    encode: Callable[[Message], Chunks]
    decode: Callable[[Any, Limits], Message]
    # Whether it carries names, resident tensors, a graph and a report beside the values.
    has_fields: bool = False


_CODECS = (
    Codec("bundle", "application/vnd.joulewire.bundle", ".jwb", bundle.encode, bundle.decode, True),
    Codec("json", "application/json", ".json", json.encode, json.decode, True),
    Codec("npy", "application/x-npy", ".npy", npy.encode, npy.decode),
    Codec("ref", "application/vnd.joulewire.ref", ".ref", ref.encode, ref.decode),
    Codec("ckhd", "application/vnd.joulewire.ckhd", ".ckhd", ckhd.encode, ckhd.decode),
)
BY_NAME = {codec.name: codec for codec in _CODECS}
BY_MEDIA_TYPE = {codec.media_type: codec for codec in _CODECS}
BY_SUFFIX = {codec.suffix: codec for codec in _CODECS}


def codec_named(name: str) -> Codec:
    if name not in BY_NAME:
        raise MediaTypeError(f"there is no codec {name!r}; use one of {', '.join(BY_NAME)}")
    return BY_NAME[name]


def encode(arrays: Sequence[Any], codec: str) -> bytes:
    """A list of arrays as one payload of the codec `bundle`, `json`, `npy`, `ref` or `ckhd`."""
    if isinstance(arrays, np.ndarray):
        raise UnsupportedError("encode takes a list of arrays; write [array] for one")
    tensors = [as_tensor(array, f"tensor {index}") for index, array in enumerate(arrays)]
    if codec == "bundle" and not tensors:
        raise UnsupportedError("a bundle needs at least one tensor")
    return b"".join(codec_named(codec).encode(Message(tensors)))


def decode(data: bytes | bytearray | memoryview, codec: str) -> list[Array]:
    """The arrays of a payload. They borrow `data` where its bytes are aligned for their dtype."""
    return codec_named(codec).decode(data, DEFAULT_LIMITS).arrays()
