"""The table of file formats: what each can hold, and how it is loaded and saved."""

import json
import zipfile
import zlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from joulewire_protocol.buffers import aligned_bytes
from joulewire_protocol.codecs import BY_SUFFIX, DEFAULT_LIMITS, Message, npy
from joulewire_protocol.codecs.layout import MappedFile
from joulewire_protocol.errors import LimitError, MediaTypeError, PayloadError, UnsupportedError
from joulewire_protocol.tensors import DTYPES, Array
from joulewire_protocol.units import format_bytes

# Compression, or a stride of zero, lets a tiny file describe more data than any machine holds.
MAX_EXPANSION = 100
FREE_EXPANSION_BYTES = 2**30

# safetensors sorts tensors by dtype and name, so their order goes in its metadata.
_ORDER_KEY = "joulewire.order"
_SAFETENSORS_DTYPES = {
    *("BOOL", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64"),
    *("F16", "BF16", "F32", "F64", "C64"),
}
_READ_BYTES = 2**20


class Format(NamedTuple):
    suffix: str
    load: Callable[[Path, MappedFile], Message]
    save: Callable[[BinaryIO, dict[str, Array]], None]
    dtypes: Collection[str] = tuple(DTYPES)
    holds_several: bool = True
    holds_names: bool = True


def default_name(index: int) -> str:
    return f"arr_{index}"


def check_expansion(tensor_bytes: int, file_bytes: int) -> None:
    if tensor_bytes > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * file_bytes):
        raise LimitError(
            f"its {format_bytes(file_bytes)} would expand to {format_bytes(tensor_bytes)}, and "
            f"beyond {format_bytes(FREE_EXPANSION_BYTES)} a file may expand only {MAX_EXPANSION} "
            "times; if you trust it, save its tensors again as dense, uncompressed arrays"
        )


def _load_codec(path: Path, data: MappedFile) -> Message:
    return BY_SUFFIX[path.suffix.lower()].decode(data, DEFAULT_LIMITS)


def _codec_format(
    suffix: str, dtypes: Collection[str] = tuple(DTYPES), *, holds_several: bool = True
) -> Format:
    codec = BY_SUFFIX[suffix]

    def save(file: BinaryIO, tensors: dict[str, Array]) -> None:
        names = [None if name == default_name(i) else name for i, name in enumerate(tensors)]
        file.writelines(codec.encode(Message(list(tensors.values()), names)))

    return Format(suffix, _load_codec, save, dtypes, holds_several, codec.has_fields)


def _load_npz(path: Path, data: MappedFile) -> Message:
    # np.load believes a member's header, and gives the bytes of a member that is not an array.
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            check_expansion(sum(member.file_size for member in members), len(data))
            arrays = [_load_member(archive, member) for member in members]
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:
        raise PayloadError(f"the zip archive is damaged or cut short ({error!s:.200})") from None
    return Message(arrays, [member.filename.removesuffix(".npy") for member in members])


def _load_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    label = f"member {member.filename!r:.100}"
    if not member.filename.endswith(".npy"):
        raise PayloadError(f"it is a zip archive, but its {label} is no .npy array")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise PayloadError(f"{label} is not compressed as NumPy does it; save it with np.savez")
    buffer = aligned_bytes(member.file_size)
    with archive.open(member) as stream:
        for start in range(0, len(buffer), _READ_BYTES):
            piece = buffer[start : start + _READ_BYTES]
            if stream.readinto(piece) != len(piece):  # type: ignore[attr-defined]
                raise EOFError(f"{label} is shorter than it claims")
    try:
        return npy.decode(buffer).array(0)
    except PayloadError as error:
        raise PayloadError(f"{label}: {error}") from None


def _save_npz(file: BinaryIO, tensors: dict[str, Array]) -> None:
    # np.savez takes the names as keywords, so it cannot save one called `file`.
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in tensors.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                member.writelines(npy.encode(Message([array])))


def _load_safetensors(path: Path, data: MappedFile) -> Message:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            names = file.offset_keys()
            for name in names:
                if (dtype := file.get_slice(name).get_dtype()) not in _SAFETENSORS_DTYPES:
                    raise UnsupportedError(
                        f"tensor {name!r:.80} has dtype {dtype}; save it as BF16 or wider"
                    )
            # Another program may have changed the tensors and kept the metadata.
            order = json.loads((file.metadata() or {}).get(_ORDER_KEY, "[]"))
            if type(order) is list and sorted(order, key=str) == sorted(names):
                names = order
            return Message([file.get_tensor(name) for name in names], names)
    except (SafetensorError, ValueError, RecursionError) as error:
        raise PayloadError(f"it is not safetensors, or is cut short ({error!s:.200})") from None


def _save_safetensors(file: BinaryIO, tensors: dict[str, Array]) -> None:
    from safetensors.numpy import save

    # The library writes an array's memory as it lies, whatever its strides.
    dense = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    file.write(save(dense, {_ORDER_KEY: json.dumps(list(dense))}))


def _all_but(dtype: str) -> list[str]:
    return [name for name in DTYPES if name != dtype]


FORMATS = {
    each.suffix: each
    for each in (
        _codec_format(".npy", _all_but("bfloat16"), holds_several=False),
        Format(".npz", _load_npz, _save_npz, _all_but("bfloat16")),
        Format(".safetensors", _load_safetensors, _save_safetensors, _all_but("complex128")),
        _codec_format(".ckhd", ("float32", "int32", "bool"), holds_several=False),
        # The codec widens other dtypes, but nothing in a file would say what they had been.
        _codec_format(".ref", ("float64",)),
        _codec_format(".jwb"),
        _codec_format(".json"),
    )
}


def format_of(path: Path) -> Format:
    if path.suffix.lower() not in FORMATS:
        raise MediaTypeError(f"a tensor file's name ends in one of {', '.join(FORMATS)}")
    return FORMATS[path.suffix.lower()]
