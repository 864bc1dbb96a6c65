"""What a payload holds, whatever its codec."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from joulewire_protocol.codecs.numbers import Untyped
from joulewire_protocol.errors import LimitError, PayloadError, UnsupportedError
from joulewire_protocol.tensors import MAX_RANK, Array

# An encoded payload, in pieces that borrow the arrays' memory.
Chunks: TypeAlias = list[bytes | memoryview]


class Resident(NamedTuple):
    """A tensor that stays on the server. A reply gives its dtype and shape too."""

    id: str
    dtype: str | None = None
    shape: tuple[int, ...] | None = None

    def document(self) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if value is not None}


Entry: TypeAlias = Array | Resident | Untyped


@dataclass(slots=True)
class Message:
    tensors: Sequence[Entry]
    names: Sequence[str | None] = ()
    # A graph, signature or report, as JSON values; only bundles and JSON have them.
    fields: dict[str, Any] = field(default_factory=dict)
    # Set by decoders: the size of the encoded tensors alone.
    payload_bytes: int = 0

    def __post_init__(self) -> None:
        self.names = self.names or [None] * len(self.tensors)

    def array(self, index: int) -> Array:
        entry = self.tensors[index]
        if isinstance(entry, Resident):
            raise UnsupportedError(
                f"tensor {index} is a resident tensor's id, where its values are needed; "
                "only the bundle and json codecs can name one, and only as an input of a run"
            )
        return entry.to_array(None) if isinstance(entry, Untyped) else entry

    def arrays(self) -> list[Array]:
        return [self.array(index) for index in range(len(self.tensors))]

    def only_array(self, codec: str) -> Array:
        if len(self.tensors) != 1:
            raise UnsupportedError(
                f"{codec} holds exactly one tensor, not {len(self.tensors)}; use bundle or json"
            )
        return self.array(0)


class Limits(NamedTuple):
    """How much structure a decoder accepts. A server sets each with the flag of the same name."""

    max_tensors: int = 2**20
    max_rank: int = MAX_RANK
    max_json_depth: int = 128
    max_bundle_header_bytes: int = 2**30

    def check(self, name: str, value: int, subject: str) -> None:
        if value > (limit := getattr(self, name)):
            raise over_limit(subject, value, name, limit)


DEFAULT_LIMITS = Limits()


def over_limit(subject: str, value: int, setting: str, limit: int) -> LimitError:
    return LimitError(
        f"{subject} is {value}, over the limit {setting}={limit}; send less, or raise it with "
        f"the server's --{setting.replace('_', '-')} or JOULEWIRE_{setting.upper()}"
    )


def label_of(index: int, name: str | None = None) -> str:
    return f"tensor {index}" if name is None else f"tensor {index} ({name!r:.80})"


def parse_resident(entry: dict[str, Any], label: str) -> Resident:
    if not is_text(entry["id"]) or not entry.keys() <= {"id", "name", "dtype", "shape"}:
        raise PayloadError(f'{label}: a resident tensor is written {{"id": "..."}}, with no data')
    shape = parse_integers(entry, "shape", label) if "shape" in entry else None
    return Resident(entry["id"], str(entry["dtype"]) if "dtype" in entry else None, shape)


def parse_name(entry: dict[str, Any], index: int) -> str | None:
    name: str | None = entry.get("name")
    if name is not None and not is_text(name):
        raise PayloadError(
            f"tensor {index}: the name must be printable text of up to 1,000 letters"
        )
    return name


def parse_integers(entry: dict[str, Any], key: str, label: str) -> tuple[int, ...]:
    values = entry.get(key)
    if type(values) is not list or not all(map(is_integer, values)):
        raise PayloadError(f"{label}: {key!r} must be a list of 64-bit integers")
    return tuple(values)


def is_integer(value: Any) -> bool:
    return type(value) is int and -(2**63) <= value < 2**63


def is_text(value: Any) -> bool:
    return type(value) is str and len(value) <= 1000 and value.isprintable()
